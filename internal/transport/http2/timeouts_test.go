package http2

import (
	"fmt"
	"io"
	"math"
	"testing"
	"testing/synctest"
	"time"

	frames "golang.org/x/net/http2"
)

func (p *peer) assertClosesAfter(timeout time.Duration) {
	p.t.Helper()
	time.Sleep(timeout - time.Nanosecond)
	assertEqual(p.t, "closed before the timeout", p.isClosed(), false)
	time.Sleep(time.Nanosecond)
	assertEqual(p.t, "closed at the timeout", p.isClosed(), true)
}

func TestPreface(t *testing.T) {
	runPeerWithoutPreface(t, largeBudget, func(p *peer) {
		_, _ = io.WriteString(p, frames.ClientPreface)
		p.assertClosesAfter(testHeaderTimeout)
	})
	runPeerWithoutPreface(t, largeBudget, func(p *peer) {
		_, _ = io.WriteString(p, frames.ClientPreface)
		_ = p.WritePing(false, [8]byte{})
		p.assertGoAway(frames.ErrCodeProtocol)
	})
}

func TestIdleTimeoutStartsAtLastStreamAndIgnoresPings(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		time.Sleep(testIdleTimeout - time.Second)
		p.assertUsable()
		time.Sleep(testIdleTimeout / 2)
		_ = p.WritePing(false, [8]byte{})
		p.assertClosesAfter(testIdleTimeout / 2)
		assertEqual(p.t, "GOAWAY", fmt.Sprint(p.goAways), fmt.Sprint([]goAwayRecord{{1, frames.ErrCodeNo}}))
	})
}

func TestHeaderTimeoutCoversWholeBlock(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		id := p.allocateID()
		p.sendBlock(id, true, p.encodeFields(newRequestFields("/ok")...), 3)
		time.Sleep(2 * testHeaderTimeout)
		p.assertResponse(id, nil)

		_ = p.WriteHeaders(frames.HeadersFrameParam{StreamID: 3, BlockFragment: staticFieldBlock})
		time.Sleep(testHeaderTimeout / 2)
		_ = p.WriteContinuation(3, false, staticFieldBlock)
		p.assertClosesAfter(testHeaderTimeout / 2)
	})
}

func TestInactiveClientMustAcknowledgePing(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		p.sendRequest("/wait")
		for count := 1; count <= 3; count++ {
			_ = p.WritePing(true, [8]byte{})
			time.Sleep(2 * testIdleTimeout)
			synctest.Wait()
			assertEqual(p.t, "PING frames", p.frameCounts[frames.FramePing], count)
		}
		p.assertClosesAfter(testIdleTimeout)
	})
}

func TestProgressRestartsStallTimeout(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		p.setInitialWindow(0)
		id := p.sendRequest("/data/3")
		for range 3 {
			time.Sleep(testIdleTimeout - time.Second)
			p.grantWindow(id, 1)
		}
		p.assertResponse(id, testData[:3])
	})
}

func TestStreamsQueuedForSlowConnectionDoNotTimeOut(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		p.assertResponse(p.sendRequest("/data/65535"), testData[:initialWindow])
		ids := []uint32{p.sendRequest("/data/10"), p.sendRequest("/data/10"), p.sendRequest("/data/10")}
		for range ids {
			time.Sleep(testIdleTimeout - time.Second)
			p.grantWindow(0, 10)
		}
		for _, id := range ids {
			p.assertResponse(id, testData[:10])
		}
	})
}

func TestIdleWorkerExpires(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		p.assertUsable()
		assertEqual(p.t, "reserved bytes of an idle worker", p.getReserved(), workerCost)
		time.Sleep(idleWorkerTTL)
		synctest.Wait()
		assertEqual(p.t, "reserved bytes after the TTL", p.getReserved(), 0)
		p.assertReset(p.sendRequest("/no-response"), frames.ErrCodeInternal)
	})
}

func TestShutdownHasTwoStages(t *testing.T) {
	for name, finishStage := range map[string]func(p *peer){
		"PING is acknowledged": func(p *peer) { _ = p.WritePing(true, p.lastPing) },
		"timeout":              func(*peer) { time.Sleep(goAwayTimeout) },
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				p.server.Shutdown()
				inTransitID := p.startUpload("/echo")
				synctest.Wait()
				finishStage(p)
				synctest.Wait()
				assertEqual(p.t, "GOAWAY", fmt.Sprint(p.goAways), fmt.Sprint([]goAwayRecord{{math.MaxInt32, frames.ErrCodeNo}, {inTransitID, frames.ErrCodeNo}}))

				p.sendData(p.startUpload("/echo"), true, testData[:9], nil)
				assertEqual(p.t, "closed with an open stream", p.isClosed(), false)
				assertEqual(p.t, "handler starts", p.startCount.Load(), 1)
				p.sendData(inTransitID, true, testData[:9], nil)
				p.assertResponse(inTransitID, testData[:9])
				assertEqual(p.t, "closed after the last stream", p.isClosed(), true)
			})
		})
	}
}
