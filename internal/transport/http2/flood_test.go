package http2

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	frames "golang.org/x/net/http2"
)

// heapMargin covers the peer's own records, and a connection's fixed cost.
const heapMargin = 256 << 10

func (p *peer) assertHeapIsReserved(initialHeap int64) {
	p.t.Helper()
	synctest.Wait()
	assertAtMost(p.t, "heap growth", measureHeap()-initialHeap, p.getReserved()+heapMargin)
}

func TestFloodEndsConnection(t *testing.T) {
	// Handlers that ignore the reset are the worst case; any other handler returns and frees its
	// worker.
	const maxWorkerBytes = maxWorkers * workerCost
	startBlock := func(p *peer) { _ = p.WriteHeaders(frames.HeadersFrameParam{StreamID: p.allocateID()}) }
	openStream := func(p *peer) { p.startUpload("/wait") }
	cancelRequest := func(p *peer) { _ = p.WriteRSTStream(p.sendRequest("/ignore-abort"), frames.ErrCodeCancel) }
	for name, test := range map[string]struct {
		prepare, send       func(p *peer)
		maxCount, maxStarts int
		maxReserved         int64
	}{
		"RST_STREAM": {nil, cancelRequest, resetBurst, maxWorkers, maxWorkerBytes},
		"RST_STREAM after one-byte DATA": {nil, func(p *peer) {
			id := p.startUpload("/wait")
			for range 6 {
				p.sendData(id, false, testData[:1], nil)
			}
			_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
		}, resetBurst, resetBurst + 1, maxWorkerBytes + chunkSize},
		"RST_STREAM during a one-byte download": {func(p *peer) {
			p.setInitialWindow(0)
			p.sendRequest("/data/60000")
		}, func(p *peer) {
			for range 3 {
				p.grantWindow(1, 1)
				synctest.Wait()
			}
			_ = p.WriteRSTStream(p.sendRequest("/wait"), frames.ErrCodeCancel)
		}, resetBurst, resetBurst + 2, 4 * workerCost},
		// A stream that is refused for lack of a worker is reset twice.
		"reset for a zero increment":  {nil, func(p *peer) { p.grantWindow(p.sendRequest("/ignore-abort"), 0) }, (resetBurst + maxWorkers) / 2, maxWorkers, maxWorkerBytes},
		"reset for a window overflow": {nil, func(p *peer) { p.grantWindow(p.sendRequest("/ignore-abort"), maxWindow) }, resetBurst, maxWorkers, maxWorkerBytes},
		"reset for DATA after the end": {nil, func(p *peer) {
			p.sendData(p.sendRequest("/ignore-abort"), false, testData[:1], nil)
		}, resetBurst, maxWorkers, maxWorkerBytes},
		"malformed requests":     {nil, func(p *peer) { p.sendRequest("relative") }, resetBurst, 0, 0},
		"streams over the limit": {nil, openStream, MaxConcurrentStreams + resetBurst, MaxConcurrentStreams, MaxConcurrentStreams * workerCost},
		"empty CONTINUATION":     {startBlock, func(p *peer) { _ = p.WriteContinuation(1, false, nil) }, frameBurst, 0, 0},
		"large CONTINUATION": {
			startBlock, func(p *peer) { _ = p.WriteContinuation(1, false, testData[:2048]) },
			2 * MaxHeaderListSize / 2048, 0, 4*MaxHeaderListSize + maxFrameSize,
		},
		"PING":           {nil, func(p *peer) { _ = p.WritePing(false, [8]byte{}) }, frameBurst, 0, 0},
		"PING ack":       {nil, func(p *peer) { _ = p.WritePing(true, [8]byte{}) }, frameBurst, 0, 0},
		"empty SETTINGS": {nil, func(p *peer) { p.sendSettings() }, frameBurst, 0, 0},
		"long SETTINGS":  {nil, func(p *peer) { p.sendSettings(make([]frames.Setting, 100)...) }, frameBurst / 100, 0, 0},
		"PRIORITY":       {nil, func(p *peer) { _ = p.WritePriority(p.allocateID(), frames.PriorityParam{}) }, frameBurst, 0, 0},
		"WINDOW_UPDATE":  {nil, func(p *peer) { p.grantWindow(0, 1) }, frameBurst, 0, 0},
		"unknown type":   {nil, func(p *peer) { _ = p.WriteRawFrame(0xf0, 0, 0, nil) }, frameBurst, 0, 0},
		"empty DATA":     {openStream, func(p *peer) { p.sendData(1, false, nil, nil) }, frameBurst, 1, workerCost},
		"padding only":   {openStream, func(p *peer) { p.sendData(1, false, nil, make([]byte, 255)) }, frameBurst, 1, workerCost},
		"DATA on a refused stream": {
			func(p *peer) { p.startUpload("relative") }, func(p *peer) { p.sendData(1, false, testData[:4096], nil) },
			connReceiveWindow/4096 + frameBurst, 0, maxFrameSize,
		},
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				initialHeap := measureHeap()
				if test.prepare != nil {
					test.prepare(p)
				}
				var acceptedCount int
				var maxReserved int64
				for ; acceptedCount <= 2*test.maxCount; acceptedCount++ {
					test.send(p)
					if synctest.Wait(); len(p.goAways) > 0 {
						break
					}
					if maxReserved = max(maxReserved, p.getReserved()); acceptedCount == test.maxCount*9/10 {
						p.assertHeapIsReserved(initialHeap)
					}
				}
				p.assertGoAway(frames.ErrCodeEnhanceYourCalm)
				assertAtMost(p.t, "accepted repetitions", acceptedCount, test.maxCount)
				assertAtMost(p.t, "maxCount minus accepted repetitions", test.maxCount-acceptedCount, test.maxCount/20)
				assertAtMost(p.t, "handler starts", int(p.startCount.Load()), test.maxStarts)
				assertAtMost(p.t, "reserved bytes", maxReserved, test.maxReserved)
			})
		})
	}
}

func TestLegitimateClientIsNotDisconnected(t *testing.T) {
	for name, run := range map[string]func(p *peer){
		"load balancer cancels every stream each second": func(p *peer) {
			for range 10 {
				firstID := p.nextID
				for range MaxConcurrentStreams {
					p.sendRequest("/wait")
				}
				time.Sleep(time.Second)
				for id := firstID; id < p.nextID; id += 2 {
					_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
					_ = p.WritePing(false, [8]byte{}) // as net/http does
				}
			}
		},
		"half of the requests are cancelled": func(p *peer) {
			for range resetBurst + 200 {
				p.assertUsable()
				_ = p.WritePriority(p.nextID, frames.PriorityParam{})
				_ = p.WriteRSTStream(p.sendRequest("/wait"), frames.ErrCodeCancel)
			}
		},
		"PING and updates for each DATA frame": func(p *peer) {
			id := p.startUpload("/echo")
			for range frameBurst / 2 {
				p.sendData(id, false, testData[:5], nil)
				synctest.Wait()
				p.grantWindow(0, 5)
				p.grantWindow(id, 5)
				_ = p.WritePing(false, [8]byte{})
			}
		},
		"buffered download is returned in small updates": func(p *peer) {
			const size, increment = 1 << 20, 128
			p.setInitialWindow(size)
			p.grantWindow(0, size)
			p.assertResponse(p.sendRequest("/data/1048576"), testData[:size])
			for range size / increment {
				p.grantWindow(0, increment)
			}
		},
		"refused upload has small frames in transit": func(p *peer) {
			id := p.startUpload("/ok")
			p.assertResponse(id, nil)
			time.Sleep(resetDelay)
			p.assertReset(id, frames.ErrCodeNo)
			for range 2 * frameBurst {
				p.sendData(id, false, testData[:100], nil)
			}
			p.sendBlock(id, true, p.encodeFields("checksum", "1"), maxFrameSize)
		},
		"every upload is refused": func(p *peer) {
			for range resetBurst + 200 {
				id := p.startUpload("/ok")
				synctest.Wait()
				p.sendData(id, false, testData[:4096], nil)
				_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				run(p)
				p.assertUsable()
			})
		})
	}
}

func TestClientNeverReads(t *testing.T) {
	for name, test := range map[string]struct {
		budgetLimit, maxReserved int64
		maxCount                 int
		send                     func(p *peer)
	}{
		"PING": {largeBudget, 2 * largeOutputSize, largeOutputSize / 16, func(p *peer) {
			time.Sleep(time.Second / framesPerSecond)
			_ = p.WritePing(false, [8]byte{})
		}},
		"PING without a budget": {0, 0, 2 * smallOutputSize / 16, func(p *peer) { _ = p.WritePing(false, [8]byte{}) }},
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, test.budgetLimit, func(p *peer) {
				initialHeap, count := measureHeap(), 0
				for p.stopReading(); p.writeErr == nil && count <= test.maxCount; count++ {
					test.send(p)
					synctest.Wait()
				}
				assertAtMost(p.t, "accepted frames", count, test.maxCount)
				assertAtMost(p.t, "reserved bytes", p.getReserved(), test.maxReserved)
				p.assertHeapIsReserved(initialHeap)
				p.resumeReading()
				synctest.Wait()
				assertEqual(p.t, "acknowledged PINGs", p.frameCounts[frames.FramePing], count-1)
			})
		})
	}
	for _, path := range []string{"/data/4000000", "/header/3000"} {
		t.Run(path, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				p.setInitialWindow(maxWindow)
				p.grantWindow(0, maxWindow-initialWindow)
				synctest.Wait()
				initialHeap := measureHeap()
				p.stopReading()
				for range 2 * MaxConcurrentStreams {
					p.sendRequest(path)
					synctest.Wait()
				}
				assertAtMost(p.t, "reserved bytes", p.getReserved(), MaxConcurrentStreams*workerCost+2*largeOutputSize+maxFrameSize)
				p.assertHeapIsReserved(initialHeap)
				time.Sleep(testWriteTimeout)
				assertEqual(p.t, "closed after the write timeout", p.isClosed(), true)
			})
		})
	}
}

func TestZeroWindowsAreBoundedAndTimeOut(t *testing.T) {
	for name, streamWindow := range map[string]uint32{"stream": 0, "connection": maxWindow} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				p.assertResponse(p.sendRequest("/data/65535"), testData[:initialWindow])
				p.setInitialWindow(streamWindow)
				initialHeap, firstID := measureHeap(), p.nextID
				for range MaxConcurrentStreams {
					p.sendRequest("/data/4000000")
				}
				p.assertHeapIsReserved(initialHeap)
				assertAtMost(p.t, "reserved bytes", p.getReserved(), MaxConcurrentStreams*workerCost+maxFrameSize)
				time.Sleep(testIdleTimeout - time.Nanosecond)
				assertEqual(p.t, "reset before the timeout", p.waitForStream(firstID).isReset, false)
				time.Sleep(time.Nanosecond)
				for id := firstID; id < p.nextID; id += 2 {
					p.assertReset(id, frames.ErrCodeCancel)
				}
				assertEqual(p.t, "handlers", p.handlerCount.Load(), 0)
			})
		})
	}
}

func TestHPACKExpansionIsBounded(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		value := strings.Repeat("v", 3000)
		p.assertResponse(p.sendRequest("/ok", "cookie", value), nil)
		// sendExpansion sends one byte for each repetition of the indexed field.
		sendExpansion := func(path string, count int) uint32 {
			id, block := p.allocateID(), bytes.Clone(p.encodeFields(newRequestFields(path)...))
			p.sendBlock(id, true, append(block, bytes.Repeat(p.encodeFields("cookie", value), count)...), maxFrameSize)
			return id
		}
		initialHeap := measureHeap()
		assertEqual(p.t, "status of a 300 MB section", p.waitForStream(sendExpansion("/wait", 100_000)).status, "431")
		p.assertHeapIsReserved(initialHeap)
		assertAtMost(p.t, "reserved bytes", p.getReserved(), workerCost+maxFrameSize)
		p.assertUsable()

		const streamCount = 50
		for range streamCount {
			sendExpansion("/wait", 22) // just under MaxHeaderListSize
		}
		p.assertHeapIsReserved(initialHeap)
		assertEqual(p.t, "handlers", p.handlerCount.Load(), streamCount)
		assertAtMost(p.t, "reserved bytes", p.getReserved(), streamCount*(workerCost+2*MaxHeaderListSize))
	})
}
