package http2

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"testing/synctest"

	frames "golang.org/x/net/http2"
)

// A transfer is one stream in runRandomTransfers. unsent is empty for a download.
type transfer struct {
	id                 uint32
	expected, unsent   []byte
	isSent, isFinished bool
}

func TestRandomFlowControl(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) { runRandomTransfers(p, rand.New(rand.NewPCG(seed, 0))) })
		})
	}
}

func runRandomTransfers(p *peer, random *rand.Rand) {
	transfers := make([]transfer, 60)
	for i := range transfers {
		size := random.IntN(1 << random.IntN(19))
		if i < 2 {
			size = streamReceiveWindow * 3 / 2
		}
		if i%3 == 2 {
			transfers[i] = transfer{id: p.sendRequest(fmt.Sprint("/data/", size)), expected: testData[:size], isSent: true}
		} else {
			transfers[i] = transfer{id: p.startUpload("/echo"), expected: testData[i : i+size], unsent: testData[i : i+size]}
		}
	}
	for step := 0; len(transfers) > 0; step++ {
		if step > 100_000 || p.writeErr != nil {
			p.t.Fatalf("%d transfers are incomplete at step %d: %v, GOAWAY %v", len(transfers), step, p.writeErr, p.goAways)
		}
		index := random.IntN(len(transfers))
		if transfers[index].runRandomStep(p, random); transfers[index].isFinished {
			transfers = append(transfers[:index], transfers[index+1:]...)
		}
	}
	synctest.Wait()
	assertAtMost(p.t, "unreturned connection window", connReceiveWindow-p.sendWindow, streamReceiveWindow/4)
}

// runRandomStep takes one random step. The server runs concurrently, unless the step waits for it.
func (x *transfer) runRandomStep(p *peer, random *rand.Rand) {
	p.mu.Lock()
	s, connSendWindow, connWindow := *p.getStreamLocked(x.id), p.sendWindow, p.receiveWindow
	streamWindow := p.initialWindow + s.grantedBytes - int64(len(s.body))
	p.mu.Unlock()
	switch action := random.IntN(1000); {
	case s.isEnded || s.isReset:
		p.assertResponse(x.id, x.expected)
		x.isFinished = true
	case action < 3 && len(x.expected) < streamReceiveWindow:
		_ = p.WriteRSTStream(x.id, frames.ErrCodeCancel)
		x.isFinished = true
	case action < 20:
		p.setInitialWindow(random.Uint32N(1 << random.IntN(18)))
	case action < 100:
		// A stream with pending data must not stall while both of its windows are positive.
		s = p.waitForStream(x.id)
		hasWindows := p.receiveWindow > 0 && p.initialWindow+s.grantedBytes > int64(len(s.body))
		if hasWindows && len(s.body) < len(x.expected)-len(x.unsent) {
			p.t.Fatalf("stream %d is stalled at %d bytes with open windows", x.id, len(s.body))
		}
	case action < 350 && connWindow < 1<<16:
		p.grantWindow(0, 1+random.Uint32N(1<<random.IntN(19)))
	case action < 600 && streamWindow < 1<<14:
		p.grantWindow(x.id, 1+random.Uint32N(1<<random.IntN(18)))
	case !x.isSent:
		padding := make([]byte, random.IntN(256))
		n := min(len(x.unsent), 1+random.IntN(maxFrameSize-256), int(min(s.sendWindow, connSendWindow))-1-len(padding))
		if n > 0 || n == 0 && len(x.unsent) == 0 {
			x.isSent = n == len(x.unsent)
			p.sendData(x.id, x.isSent, x.unsent[:n], padding)
			x.unsent = x.unsent[n:]
		}
	}
}

func TestSettingsMakeWindowNegative(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		p.setInitialWindow(100)
		id := p.sendRequest("/data/200")
		assertEqual(p.t, "bytes in the first window", len(p.waitForStream(id).body), 100)
		p.setInitialWindow(40)
		p.grantWindow(id, 60)
		assertEqual(p.t, "bytes at a window of 0", len(p.waitForStream(id).body), 100)
		p.setInitialWindow(45)
		assertEqual(p.t, "bytes after an increase", len(p.waitForStream(id).body), 105)
		p.grantWindow(id, 95)
		p.assertResponse(id, testData[:200])
	})
}

func (p *peer) fillStreamWindow() (id uint32) {
	id = p.startUpload("/wait")
	for range streamReceiveWindow / maxFrameSize {
		p.sendData(id, false, testData[:maxFrameSize], nil)
	}
	return id
}

func TestReceiveWindowsAreEnforced(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		initialHeap, id := measureHeap(), p.fillStreamWindow()
		assertEqual(p.t, "reset within the window", p.waitForStream(id).isReset, false)
		p.sendData(id, false, testData[:1], nil)
		p.assertReset(id, frames.ErrCodeFlowControl)
		assertEqual(p.t, "connection window after the reset", p.sendWindow, connReceiveWindow)

		for range connReceiveWindow / streamReceiveWindow {
			p.fillStreamWindow()
		}
		p.assertHeapIsReserved(initialHeap)
		p.assertUsable()
		p.sendData(p.startUpload("/wait"), false, testData[:1], nil)
		p.assertGoAway(frames.ErrCodeFlowControl)
	})
}

func TestExhaustedBudget(t *testing.T) {
	t.Run("refuses a stream until memory is released", func(t *testing.T) {
		runPeer(t, workerCost, func(p *peer) {
			id := p.sendRequest("/wait")
			p.assertReset(p.sendRequest("/ok"), frames.ErrCodeRefusedStream)
			_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
			synctest.Wait()
			p.assertUsable()
		})
	})
	t.Run("sends large responses through the small buffer", func(t *testing.T) {
		runPeer(t, workerCost, func(p *peer) {
			p.assertResponse(p.sendRequest("/data/60000"), testData[:60000])
			id := p.sendRequest("/header/60000")
			p.assertResponse(id, nil)
			assertEqual(p.t, "field length", len(p.waitForStream(id).fields[0].Value), 60000)
		})
	})
	t.Run("resets an upload", func(t *testing.T) {
		runPeer(t, workerCost, func(p *peer) {
			id := p.startUpload("/wait")
			p.sendData(id, false, testData[:1], nil)
			p.assertReset(id, frames.ErrCodeEnhanceYourCalm)
			p.assertUsable()
		})
	})
	t.Run("closes on a large frame", func(t *testing.T) {
		runPeer(t, workerCost, func(p *peer) {
			p.sendData(p.startUpload("/wait"), false, testData[:maxFrameSize], nil)
			p.assertGoAway(frames.ErrCodeEnhanceYourCalm)
		})
	})
}
