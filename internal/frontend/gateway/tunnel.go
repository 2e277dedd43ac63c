package gateway

import (
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/transport/bodycopy"
	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/upstream"
)

// runTunnel copies bytes in both directions until the upstream closes. The idle timeout
// applies only after the client has half-closed.
func (h *http1Client) runTunnel(upstreamConn *upstream.Conn, protocol string) error {
	if protocol == "" || !hasToken(h.hopOptions.upgrade, protocol) {
		return errUnrequestedUpgrade
	}
	h.abortBackgroundRead()
	h.status, h.keepAlive = http.StatusSwitchingProtocols, false
	h.admission.ObserveResponse(h.status, &h.responseHeader) // tunnelled bytes are not used for settlement
	h.admission.WriteHeadersNoCopy(&h.responseHeader)
	h.responseHeader.Add("Connection", "Upgrade")
	h.responseHeader.Add("Upgrade", protocol)
	if err := h.sendInterim(h.status, h.responseHeader); err != nil {
		return err
	}
	// Reads that are larger than a reader's buffer bypass it.
	h.conn.reader.Resize(http1.MinBufferSize)
	upstreamConn.Reader.Resize(http1.MinBufferSize)

	var clientDone atomic.Bool
	resetIdleTimeout := func() { _ = upstreamConn.Socket.SetReadDeadline(time.Now().Add(h.gateway.settings.IdleTimeout)) }
	h.startBackgroundRead(0, func(*exchange) {
		h.copyTunnel(upstreamConn.Stream, h.conn.reader.Read)
		clientDone.Store(true)
		resetIdleTimeout()
		closeWrite(upstreamConn.Stream)
	})
	// Copy errors are not returned: only the tunnelled protocol defines whether a close is a failure.
	var isComplete bool
	h.bytesSent, isComplete = h.copyTunnel(h.conn.stream, func(p []byte) (int, error) {
		if clientDone.Load() {
			resetIdleTimeout()
		}
		return upstreamConn.Reader.Read(p)
	})
	if isComplete {
		h.admission.Settle()
	}
	upstreamConn.Close() // the background task may be blocked in a write to upstreamConn
	return nil
}

func (h *http1Client) copyTunnel(dst io.Writer, read readerFunc) (bytesCopied int64, isComplete bool) {
	bytesCopied, readErr, writeErr := bodycopy.Copy(writerSink{dst}, tunnelSource{read}, bodycopy.Options{Account: h.conn.account})
	return bytesCopied, readErr == nil && writeErr == nil
}

// tunnelSource is a [bodycopy.Source] without framing. IsReady is always true, because there
// is no buffered head to flush.
type tunnelSource struct{ io.Reader }

func (tunnelSource) IsReady() bool             { return true }
func (tunnelSource) Trailers() httpheader.List { return nil }

// writerSink is a [bodycopy.Sink] without a head or framing.
type writerSink struct{ io.Writer }

func (s writerSink) SendBody(data []byte, _ bool, _ httpheader.List) (err error) {
	if len(data) > 0 {
		_, err = s.Write(data)
	}
	return err
}
