package http2

import (
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A Handler serves the requests of its [Stream] sequentially.
type Handler interface {
	// ServeStream responds to the stream's request; if it does not, the stream is reset.
	// No goroutine may use the stream after it returns. It reports whether the handler can
	// serve another request.
	ServeStream() (reusable bool)
	// Abort is called when the stream is reset or the connection ends, after which the
	// handler serves no further request. It must not block or call the stream's methods.
	Abort()
	// Close is called when the handler will not be used again.
	Close()
}

// A Stream is a request and its response. One goroutine may read while another writes.
type Stream struct {
	Request

	conn    *Conn
	handler Handler
	// started receives a value for each request, and is closed to stop the worker.
	started chan struct{}
	// changed is signalled when data arrives, the window opens or the stream closes.
	changed    sync.Cond
	stallTimer *time.Timer

	streamState // guarded by conn.mu
}

type streamState struct {
	id                uint32
	isOpen, isAborted bool
	requestEnded      bool
	isReadInterrupted bool
	sendWindow        int64
	receiveWindow     receiveWindow
	body              bodyBuffer
	receivedLength    int64
	trailers          httpheader.List
	// headerBytes is the number of bytes reserved for its header and trailer sections.
	headerBytes int64
	// stalledAt is when the stream began to wait for a send window, or 0.
	stalledAt time.Duration
}

// errStreamAborted matches io.ErrUnexpectedEOF, as the error of a closed connection does.
var errStreamAborted = errors.Join(errors.New("http2: the stream was reset"), io.ErrUnexpectedEOF)

const (
	// maxWorkers exceeds MaxConcurrentStreams, because a handler may outlive its stream.
	maxWorkers = 2 * MaxConcurrentStreams
	// workerCost estimates the memory of a request in flight: a stack, the handler, an
	// upstream connection and a header section of up to includedHeaderSize.
	workerCost         = 26 << 10
	includedHeaderSize = 2 << 10
)

// A workerPool holds the streams whose goroutines wait for another request. Reusing a
// goroutine saves growing its stack, which costs 1/15 of a request's CPU time.
type workerPool struct {
	idle  []*Stream
	count int // the number of running and idle workers
}

// openStream starts a handler for request, and swaps request.Header with an empty list. It
// reports false if MaxConcurrentStreams, maxWorkers or the memory budget would be exceeded.
func (c *Conn) openStream(id uint32, request *Request, headerSize int, requestEnded bool) bool {
	// The upstream request is a second copy of the header.
	headerBytes := 2 * int64(max(min(headerSize, MaxHeaderListSize)-includedHeaderSize, 0))
	size, idleCount := headerBytes, len(c.workers.idle)
	if idleCount == 0 {
		size += workerCost
	}
	if len(c.streams) >= MaxConcurrentStreams || idleCount == 0 && c.workers.count >= maxWorkers || size > 0 && !c.opts.Account.Reserve(size) {
		return false
	}
	var s *Stream
	if idleCount > 0 {
		s, c.workers.idle[idleCount-1], c.workers.idle = c.workers.idle[idleCount-1], nil, c.workers.idle[:idleCount-1]
	} else {
		s = &Stream{conn: c, started: make(chan struct{}, 1)}
		s.changed.L, s.handler = &c.mu, c.opts.NewHandler(s)
		c.workers.count++
		c.goroutines.Go(s.runWorker)
	}
	s.Request, request.Header = *request, s.Header
	s.streamState = streamState{
		id: id, isOpen: true, requestEnded: requestEnded, headerBytes: headerBytes, body: s.body,
		sendWindow: c.initialSendWindow, receiveWindow: receiveWindow{available: streamReceiveWindow},
	}
	if c.streams[id] = s; len(c.streams) == 1 {
		c.isActive.Store(true)
	}
	s.started <- struct{}{}
	return true
}

func (s *Stream) runWorker() {
	for range s.started {
		if !s.finishRequest(s.handler.ServeStream()) {
			break
		}
	}
	s.handler.Close()
	s.conn.opts.Account.Release(workerCost)
}

// finishRequest closes the stream, and reports whether its worker waits for another request.
func (s *Stream) finishRequest(reusable bool) bool {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.isOpen {
		c.resetStream(s.id, frames.ErrCodeInternal)
	}
	s.discardBody()
	if s.headerBytes > 0 {
		c.opts.Account.Release(s.headerBytes)
	}
	if !reusable || s.isAborted || c.closeErr != nil {
		c.workers.count--
		return false
	}
	s.Request, s.trailers = Request{Header: s.Header.Reset()}, nil
	c.workers.idle = append(c.workers.idle, s)
	c.scheduleWorkerExpiry()
	return true
}

func (c *Conn) stopIdleWorkers() {
	for _, s := range c.workers.idle {
		close(s.started)
	}
	c.workers = workerPool{count: c.workers.count - len(c.workers.idle)}
}

// closeStream removes s from the open streams. It requires mu, as do the methods below.
func (c *Conn) closeStream(s *Stream) {
	s.isOpen = false
	s.changed.Broadcast()
	if delete(c.streams, s.id); len(c.streams) == 0 {
		c.isActive.Store(false)
		c.timeouts.idleSince = clock.GetUptime()
		c.closeIfDrained()
	}
}

// abortStream closes an open stream whose response is incomplete.
func (c *Conn) abortStream(s *Stream) {
	s.isAborted = true
	c.closeStream(s)
	s.discardBody()
	c.windowOpened.Broadcast()
	c.output.drained.Broadcast()
	s.handler.Abort()
}

// resetStream sends RST_STREAM, and aborts the stream if it is open.
func (c *Conn) resetStream(id uint32, code frames.ErrCode) {
	c.writeReset(id, code)
	if s := c.streams[id]; s != nil {
		c.abortStream(s)
	}
}

func (c *Conn) writeReset(id uint32, code frames.ErrCode) {
	_ = c.output.framer.WriteRSTStream(id, code)
	c.ignoreStream(id)
}

// ignoreStream discards the frames that are in transit on the stream id.
func (c *Conn) ignoreStream(id uint32) {
	if !c.resetIDs.contains(id) {
		c.resetIDs.add(id)
	}
	c.credit.discardableBytes = connReceiveWindow
}

// recentIDs holds the IDs of the last streams that the server reset.
type recentIDs struct {
	ids       []uint32
	nextIndex int
	maxID     uint32
}

func (r *recentIDs) add(id uint32) {
	if r.maxID = max(r.maxID, id); len(r.ids) < maxWorkers {
		r.ids = append(r.ids, id)
		return
	}
	r.ids[r.nextIndex], r.nextIndex = id, (r.nextIndex+1)%maxWorkers
}

func (r *recentIDs) contains(id uint32) bool { return id <= r.maxID && slices.Contains(r.ids, id) }
