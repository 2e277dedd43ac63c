package main

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	streamsPerConn = 32
	receiveWindow  = 1 << 30
)

// connectHTTP2 returns callerCount callers, streamsPerConn on each connection. The
// net/http and gRPC clients use as much CPU as their servers, and would be the bottleneck.
func (e endpoint) connectHTTP2(h *harness, callerCount int) (callers []requestFunc) {
	requests := make([]request, e.workload.keyCount)
	for i := range requests {
		requests[i] = e.buildRequest(e.workload, formatKey(i))
	}
	var conn *http2Conn
	for i := range callerCount {
		if i%streamsPerConn == 0 {
			socket, err := e.dial()
			h.requireNoError(err)
			h.Cleanup(func() { socket.Close() })
			conn = newHTTP2Conn(socket)
		}
		conn, s := conn, &http2Stream{done: make(chan error, 1)}
		callers = append(callers, func(key string) (bool, error) {
			conn.sendRequest(&requests[parseKeyNumber(key)], s)
			if err := <-s.done; err != nil {
				return false, err
			}
			return e.isAllowed(s.status, s.body)
		})
	}
	return callers
}

// An http2Conn is a cleartext HTTP/2 client for small requests. It ignores the server's
// flow-control windows, which are larger than the bytes in flight.
type http2Conn struct {
	conn   net.Conn
	framer *http2.Framer

	mu           sync.Mutex
	writer       *bufio.Writer
	flushing     bool
	headerBlock  bytes.Buffer
	encoder      *hpack.Encoder
	nextStreamID uint32
	streams      map[uint32]*http2Stream
	err          error
}

// An http2Stream holds one response, and is reused for each request of a caller.
type http2Stream struct {
	status int
	body   []byte
	err    error
	done   chan error
}

// newHTTP2Conn buffers the connection preface and starts the reader. A bufio.Writer's
// error is sticky, so only Flush is checked.
func newHTTP2Conn(conn net.Conn) *http2Conn {
	c := &http2Conn{conn: conn, writer: bufio.NewWriterSize(conn, 64<<10), nextStreamID: 1, streams: map[uint32]*http2Stream{}}
	c.framer = http2.NewFramer(c.writer, bufio.NewReaderSize(conn, 64<<10))
	c.framer.SetReuseFrames()
	c.encoder = hpack.NewEncoder(&c.headerBlock)
	_, _ = c.writer.WriteString(http2.ClientPreface)
	_ = c.framer.WriteSettings()
	_ = c.framer.WriteWindowUpdate(0, receiveWindow)
	go func() { c.failStreams(c.readFrames()) }()
	return c
}

func (c *http2Conn) sendRequest(req *request, s *http2Stream) {
	s.status, s.body, s.err = 0, s.body[:0], nil
	c.writeFrames(func() {
		if c.err != nil {
			s.done <- c.err
			return
		}
		c.headerBlock.Reset()
		for _, headers := range [][]header{{{":method", req.method}, {":scheme", "http"}, {":authority", "api.example"}, {":path", req.path}}, req.headers} {
			for _, h := range headers {
				_ = c.encoder.WriteField(hpack.HeaderField{Name: h.name, Value: h.value})
			}
		}
		_ = c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: c.nextStreamID, BlockFragment: c.headerBlock.Bytes(), EndHeaders: true, EndStream: req.body == nil})
		if req.body != nil {
			_ = c.framer.WriteData(c.nextStreamID, true, req.body)
		}
		c.streams[c.nextStreamID] = s
		c.nextStreamID += 2
	})
}

// writeFrames calls bufferFrames with c.mu held. The first writer then yields, so that
// other runnable writers add their frames, and flushes all of them in one system call.
func (c *http2Conn) writeFrames(bufferFrames func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	bufferFrames()
	if c.flushing {
		return
	}
	c.flushing = true
	c.mu.Unlock()
	runtime.Gosched()
	c.mu.Lock()
	c.flushing = false
	if c.conn.SetDeadline(time.Now().Add(waitTimeout)) != nil || c.writer.Flush() != nil {
		c.conn.Close() // readFrames then returns, which fails the streams.
	}
}

func (c *http2Conn) readFrames() error {
	var (
		s             *http2Stream
		receivedBytes uint32
	)
	decoder := hpack.NewDecoder(4096, func(f hpack.HeaderField) {
		if f.Name == ":status" {
			s.status, s.err = strconv.Atoi(f.Value)
		} else if f.Name == "grpc-status" && f.Value != "0" {
			s.err = fmt.Errorf("gRPC status %s", f.Value)
		}
	})
	for {
		frame, err := c.framer.ReadFrame()
		if err != nil {
			return err
		}
		id, streamEnded := frame.Header().StreamID, false
		c.mu.Lock()
		s = c.streams[id]
		c.mu.Unlock()
		switch f := frame.(type) {
		case *http2.HeadersFrame:
			if _, err := decoder.Write(f.HeaderBlockFragment()); err != nil {
				return err
			}
			streamEnded = f.StreamEnded()
		case *http2.DataFrame:
			s.body, streamEnded = append(s.body, f.Data()...), f.StreamEnded()
			if receivedBytes += f.Length; receivedBytes > receiveWindow/2 {
				c.writeFrames(func() { _ = c.framer.WriteWindowUpdate(0, receivedBytes) })
				receivedBytes = 0
			}
		case *http2.SettingsFrame:
			if !f.IsAck() {
				c.writeFrames(func() { _ = c.framer.WriteSettingsAck() })
			}
		case *http2.PingFrame:
			c.writeFrames(func() { _ = c.framer.WritePing(true, f.Data) })
		case *http2.RSTStreamFrame:
			if f.ErrCode != http2.ErrCodeNo {
				return fmt.Errorf("the server reset a stream: %v", f.ErrCode)
			}
		case *http2.GoAwayFrame:
			return fmt.Errorf("the server sent GOAWAY: %v", f.ErrCode)
		}
		if streamEnded {
			c.mu.Lock()
			delete(c.streams, id)
			c.mu.Unlock()
			s.done <- s.err
		}
	}
}

func (c *http2Conn) failStreams(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.err = err
	for _, s := range c.streams {
		s.done <- err
	}
}
