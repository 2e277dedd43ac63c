package redistest

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

// Proxy is a TCP proxy that injects faults. Its methods are safe for concurrent use.
type Proxy struct {
	// Addr is the proxy's listen address, as host:port.
	Addr string

	workers sync.WaitGroup

	mu       sync.Mutex
	target   *Server
	latency  time.Duration
	dropping bool
	pairs    map[*connPair]struct{}
	held     map[*connPair][]byte // the withheld requests of each connection that HoldRequests selected
}

// A connPair is a client connection and the corresponding server connection.
type connPair struct {
	cancel       context.CancelFunc
	server       net.Conn // set before any request is read
	replyDropped bool     // guarded by Proxy.mu
}

// StartProxy relays connections to target until the test ends. While the target
// is down, it accepts connections and closes them immediately.
func StartProxy(tb testing.TB, target *Server) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", formatLoopbackAddr(0))
	if err != nil {
		tb.Fatalf("redistest: %v", err)
	}
	p := &Proxy{Addr: listener.Addr().String(), target: target, pairs: map[*connPair]struct{}{}, held: map[*connPair][]byte{}}
	ctx, cancel := context.WithCancel(context.Background())
	p.workers.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.workers.Go(func() { p.relayConn(ctx, client) })
		}
	})
	tb.Cleanup(func() {
		listener.Close()
		cancel()
		p.workers.Wait()
	})
	return p
}

// URL is the target's URL with the proxy's address.
func (p *Proxy) URL() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.target.getScheme() + p.Addr
}

// SetTarget sends new connections to target. Open connections are unaffected, as after
// a DNS change.
func (p *Proxy) SetTarget(target *Server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// SetLatency delays every subsequent reply by latency, without limiting throughput.
func (p *Proxy) SetLatency(latency time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.latency = latency
}

// DropReplies sets whether replies are discarded; commands are still forwarded. Disabling
// it closes the connections that lost a reply, since TCP never skips bytes and a client
// would match later replies to the wrong commands.
func (p *Proxy) DropReplies(drop bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropping = drop
	for pair := range p.pairs {
		if pair.replyDropped && !drop {
			pair.cancel()
		}
	}
}

// HoldRequests buffers all subsequent requests on open connections instead of forwarding them.
// New connections are unaffected.
func (p *Proxy) HoldRequests() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pair := range p.pairs {
		if _, isHeld := p.held[pair]; !isHeld {
			p.held[pair] = nil
		}
	}
}

// ResumeRequests undoes HoldRequests, and forwards the withheld requests of the
// connections that are still open.
func (p *Proxy) ResumeRequests() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pair, requests := range p.held {
		if len(requests) > 0 {
			_, _ = pair.server.Write(requests) // fails if the connection is closed
		}
	}
	clear(p.held)
}

// HasHeldRequest reports whether a withheld request contains text.
func (p *Proxy) HasHeldRequest(text string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, requests := range p.held {
		if bytes.Contains(requests, []byte(text)) {
			return true
		}
	}
	return false
}

// DeliverHeldRequests sends the withheld requests, even those of closed connections, and
// returns when the server has run them. It uses new connections, without a handshake, and
// discards the replies.
func (p *Proxy) DeliverHeldRequests(tb testing.TB) {
	tb.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	for pair, requests := range p.held {
		if err := sendAndDiscardReplies(p.target.Addr, requests); err != nil {
			tb.Fatalf("redistest: delivering held requests: %v", err)
		}
		p.held[pair] = nil
	}
}

func sendAndDiscardReplies(addr string, requests []byte) error {
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(testutil.WaitTimeout)); err != nil {
		return err
	}
	if _, err := conn.Write(append(requests, "QUIT\r\n"...)); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, conn)
	return err
}

// A requestWriter forwards a connection's requests, unless they are withheld.
type requestWriter struct {
	proxy *Proxy
	pair  *connPair
}

func (w requestWriter) Write(data []byte) (int, error) {
	w.proxy.mu.Lock()
	requests, isHeld := w.proxy.held[w.pair]
	if isHeld {
		w.proxy.held[w.pair] = append(requests, data...)
	}
	w.proxy.mu.Unlock()
	if isHeld {
		return len(data), nil
	}
	return w.pair.server.Write(data)
}

// CloseConnections closes every open connection. New ones are still accepted.
func (p *Proxy) CloseConnections() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pair := range p.pairs {
		pair.cancel()
	}
}

func (p *Proxy) relayConn(ctx context.Context, client net.Conn) {
	defer client.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pair := &connPair{cancel: cancel}
	target := p.addPair(pair)
	defer p.removePair(pair)

	server, err := new(net.Dialer).DialContext(ctx, "tcp", target.Addr)
	if err != nil {
		return
	}
	defer server.Close()
	pair.server = server

	replies := make(chan replyChunk, 1024)
	p.workers.Go(func() {
		defer cancel()
		_, _ = io.Copy(requestWriter{p, pair}, client) // EOF and errors both close the connection pair.
	})
	p.workers.Go(func() { p.readReplies(ctx, pair, server, replies) })
	p.workers.Go(func() {
		defer cancel()
		forwardReplies(ctx, client, replies)
	})
	<-ctx.Done()
}

func (p *Proxy) addPair(pair *connPair) (target *Server) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pairs[pair] = struct{}{}
	return p.target
}

func (p *Proxy) removePair(pair *connPair) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.pairs, pair)
}

// A replyChunk is bytes read from the server, and the time at which to forward them.
type replyChunk struct {
	data   []byte
	sendAt time.Time
}

func (p *Proxy) readReplies(ctx context.Context, pair *connPair, server io.Reader, replies chan<- replyChunk) {
	defer close(replies)
	buf := make([]byte, 32<<10)
	for {
		n, err := server.Read(buf)
		if err != nil {
			return
		}
		p.mu.Lock()
		pair.replyDropped = pair.replyDropped || p.dropping
		drop, sendAt := pair.replyDropped, time.Now().Add(p.latency)
		p.mu.Unlock()
		if drop {
			continue
		}
		select {
		case replies <- replyChunk{data: bytes.Clone(buf[:n]), sendAt: sendAt}:
		case <-ctx.Done():
			return
		}
	}
}

func forwardReplies(ctx context.Context, client io.Writer, replies <-chan replyChunk) {
	for r := range replies {
		select {
		case <-time.After(time.Until(r.sendAt)):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return
		}
		if _, err := client.Write(r.data); err != nil {
			return
		}
	}
}
