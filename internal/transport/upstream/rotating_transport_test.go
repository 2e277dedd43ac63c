package upstream

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testutil"
)

// A pipeListener accepts in-memory connections, which work on a virtual clock.
type pipeListener chan net.Conn

func (l pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l pipeListener) Close() error   { close(l); return nil }
func (l pipeListener) Addr() net.Addr { return &net.UnixAddr{} }

func TestRotationReplacesConnsAndKeepsStreams(t *testing.T) {
	t.Run("HTTP1", func(t *testing.T) { checkRotation(t, false) })
	t.Run("HTTP2", func(t *testing.T) { checkRotation(t, true) })
}

func checkRotation(t *testing.T, useHTTP2 bool) {
	const streamDuration = 12 * time.Minute
	synctest.Test(t, func(t *testing.T) {
		var (
			protocols              http.Protocols
			dialCount, closedCount atomic.Int32
		)
		protocols.SetHTTP1(!useHTTP2)
		protocols.SetUnencryptedHTTP2(useHTTP2)
		server := &http.Server{
			Protocols: &protocols,
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/stream" {
					_ = http.NewResponseController(w).Flush()
					time.Sleep(streamDuration)
					fmt.Fprint(w, "end")
				}
			}),
			ConnState: func(_ net.Conn, state http.ConnState) {
				if state == http.StateClosed {
					closedCount.Add(1)
				}
			},
		}
		listener := make(pipeListener)
		go func() { _ = server.Serve(listener) }()
		defer server.Close()
		client := &http.Client{Transport: NewRotatingTransport((&http.Transport{
			Protocols: &protocols,
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				clientConn, serverConn := net.Pipe()
				listener <- serverConn
				dialCount.Add(1)
				return clientConn, nil
			},
		}).Clone)}

		stream := testutil.Must(client.Get("http://app/stream")) //nolint:bodyclose // Must hides the Close below
		defer stream.Body.Close()
		for range streamDuration / (5 * time.Second) {
			testutil.Must(client.Get("http://app/")).Body.Close() //nolint:bodyclose // Must hides this Close
			time.Sleep(5 * time.Second)
		}
		if body, err := io.ReadAll(stream.Body); err != nil || string(body) != "end" {
			t.Errorf("the stream returned %q, %v; expected \"end\"", body, err)
		}
		synctest.Sleep(IdleConnTimeout + time.Second)
		// net/http itself may replace an h2c connection once per transport.
		if dialed, closed := dialCount.Load(), closedCount.Load(); dialed < 6 || dialed > 24 || closed != dialed {
			t.Errorf("%d connections were dialed and %d closed, expected 6 to 24 of both", dialed, closed)
		}
	})
}
