// Package http2 serves one HTTP/2 connection. Package golang.org/x/net/http2 encodes and
// decodes its frames and header blocks; this package implements stream state and flow control.
//
// One goroutine reads frames, one writes, and each stream's [Handler] runs on a reusable
// worker. A handler receives only well-formed requests (RFC 9113, section 8.1.1). Every buffer
// that a client can grow is reserved from the connection's memory account, and frames that
// carry no request data are rate-limited.
package http2

import (
	"bufio"
	"errors"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/memorybudget"
)

const (
	// MaxConcurrentStreams is the number of streams that a client may have open.
	MaxConcurrentStreams = 250
	// MaxHeaderListSize limits a header section, counted as in RFC 9113, section 6.5.2.
	MaxHeaderListSize = 68 << 10

	// A stream's window is a fraction of the connection's, so that one stalled upload does not
	// block other streams.
	streamReceiveWindow = 1 << 20
	connReceiveWindow   = 4 << 20

	// The protocol's initial values. maxFrameSize stays at its initial value in both directions.
	initialWindow = 65535
	maxFrameSize  = 16 << 10
	maxWindow     = math.MaxInt32
)

// Options configure a [Conn].
type Options struct {
	// IdleTimeout limits the time without a stream, and a stream's wait for flow-control
	// credit. A client that sends no frame for IdleTimeout must also acknowledge a PING.
	IdleTimeout time.Duration
	// HeaderTimeout limits the time from the first to the last frame of a header block.
	HeaderTimeout time.Duration
	Account       *memorybudget.Account
	// NewHandler returns the handler of a new worker. It must not call the stream's methods.
	NewHandler func(*Stream) Handler
}

// A Conn is the server side of a connection.
type Conn struct {
	opts   Options
	socket net.Conn
	input  *bufio.Reader
	// isActive mirrors len(streams) > 0, for readers without mu.
	isActive   atomic.Bool
	goroutines sync.WaitGroup

	// These fields belong to the reading goroutine.
	frameReader     *frames.Framer
	decoder         headerDecoder
	readsLargeFrame bool

	mu sync.Mutex
	// closeErr is set once no further frame is read. Pending output is still written.
	closeErr       error
	streams        map[uint32]*Stream
	maxStreamID    uint32
	resetIDs       recentIDs
	deferredResets []deferredReset
	workers        workerPool
	output         output
	hasSentHeaders bool
	credit         floodCredit
	timeouts       timeouts
	goAway         goAwayState

	receiveWindow receiveWindow
	// sendWindow is the connection's send window, and initialSendWindow is the send window of
	// each new stream.
	sendWindow, initialSendWindow int64
	// windowOpened wakes one waiting stream at a time, each of which wakes the next.
	windowOpened sync.Cond
	// windowOpenedAt is when sendWindow last increased from 0.
	windowOpenedAt time.Duration
}

// NewConn returns a connection that reads from input, starting at the client's preface, and
// writes to socket. Only the read deadline of socket is set, to interrupt input; its writes
// must have a timeout of their own.
func NewConn(socket net.Conn, input *bufio.Reader, opts Options) *Conn {
	c := &Conn{
		opts: opts, socket: socket, input: input, frameReader: frames.NewFramer(nil, input), streams: make(map[uint32]*Stream),
		receiveWindow: receiveWindow{available: connReceiveWindow}, sendWindow: initialWindow, initialSendWindow: initialWindow,
		credit: newFloodCredit(),
	}
	c.frameReader.SetReuseFrames()
	c.frameReader.SetMaxReadFrameSize(maxFrameSize)
	c.windowOpened.L = &c.mu
	c.decoder.init()
	c.initOutput()
	_ = c.output.framer.WriteSettings(
		frames.Setting{ID: frames.SettingMaxConcurrentStreams, Val: MaxConcurrentStreams},
		frames.Setting{ID: frames.SettingInitialWindowSize, Val: streamReceiveWindow},
		frames.Setting{ID: frames.SettingMaxHeaderListSize, Val: MaxHeaderListSize},
	)
	_ = c.output.framer.WriteWindowUpdate(0, connReceiveWindow-initialWindow)
	c.initTimeouts()
	return c
}

// IsIdle reports whether the connection has no open stream. It does not block.
func (c *Conn) IsIdle() bool { return !c.isActive.Load() }

// Serve returns once the connection has ended, its output has been written and every
// handler has returned. It does not close the socket. The socket's read deadline applies to
// the preface, and is then cleared.
func (c *Conn) Serve() {
	c.goroutines.Go(c.runWriter)
	err := errConnClosed
	defer func() {
		c.mu.Lock()
		c.closeWithError(err)
		c.mu.Unlock()
		c.goroutines.Wait()
		c.releaseBuffers()
	}()
	err = c.readPreface()
	for err == nil {
		err = c.readFrame()
	}
}

// releaseBuffers releases the connection-level buffers and their reservations, because the
// caller may retain the Conn while the socket lingers.
func (c *Conn) releaseBuffers() {
	c.mu.Lock()
	defer c.mu.Unlock()
	o, size := &c.output, 2*len(c.decoder.block.fragments)
	if c.readsLargeFrame {
		size += maxFrameSize
	}
	if o.writesLargeFrame {
		size += maxFrameSize
	}
	if o.large != nil {
		size += largeOutputSize
	}
	c.frameReader, c.decoder, o.framer, o.pending, o.large = nil, headerDecoder{}, nil, nil, nil
	c.opts.Account.Release(int64(size))
}

var (
	errConnClosed  = errors.New("http2: the connection is closed")
	errProtocol    = error(frames.ConnectionError(frames.ErrCodeProtocol))
	errFlowControl = error(frames.ConnectionError(frames.ErrCodeFlowControl))
	// errExcessiveLoad ends a connection that exceeds its flood credit or memory budget.
	errExcessiveLoad = error(frames.ConnectionError(frames.ErrCodeEnhanceYourCalm))
)

// closeWithError aborts every stream and stops the reader. It sends GOAWAY if err is a
// connection error. It requires mu.
func (c *Conn) closeWithError(err error) {
	if c.closeErr != nil {
		return
	}
	if code, ok := errors.AsType[frames.ConnectionError](err); ok {
		_ = c.output.framer.WriteGoAway(c.getLastStreamID(), frames.ErrCode(code), nil)
	}
	c.closeErr = err
	for _, s := range c.streams {
		c.abortStream(s)
	}
	c.stopIdleWorkers()
	c.timeouts.timer.Stop()
	c.output.ready.Signal()
	c.output.drained.Broadcast()
	_ = c.socket.SetReadDeadline(time.Unix(1, 0))
}

// readPreface reads the client's preface, which ends with a SETTINGS frame.
func (c *Conn) readPreface() error {
	const frameTypeOffset = len(frames.ClientPreface) + 3
	preface, err := c.input.Peek(len(frames.ClientPreface))
	if err == nil && string(preface) == frames.ClientPreface {
		preface, err = c.input.Peek(frameTypeOffset + 1)
	}
	switch {
	case err != nil:
		return err
	case len(preface) <= frameTypeOffset || frames.FrameType(preface[frameTypeOffset]) != frames.FrameSettings:
		return errProtocol
	}
	_, _ = c.input.Discard(len(frames.ClientPreface))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeErr == nil {
		_ = c.socket.SetReadDeadline(time.Time{})
	}
	return c.closeErr
}

// readFrame reads and handles one frame. An error ends the connection.
func (c *Conn) readFrame() error {
	header, err := c.frameReader.ReadFrameHeader()
	if errors.Is(err, frames.ErrFrameTooLarge) {
		return frames.ConnectionError(frames.ErrCodeFrameSize)
	} else if err != nil {
		return err
	}
	if header.Length > smallFrameSize && !c.readsLargeFrame { // the Framer keeps its buffer
		if c.readsLargeFrame = c.opts.Account.Reserve(maxFrameSize); !c.readsLargeFrame {
			return errExcessiveLoad
		}
	}
	frame, err := c.frameReader.ReadFrameForHeader(header)

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closeErr != nil {
		return c.closeErr
	}
	c.timeouts.hasReadFrame = true
	switch {
	case err == nil:
		err = c.handleFrame(frame)
	case errors.Is(err, io.ErrUnexpectedEOF): // also the Framer's error for a payload that lacks a field
		return frames.ConnectionError(frames.ErrCodeFrameSize)
	case header.Type == frames.FrameHeaders && !isIOError(err):
		return errProtocol // skipping a header block would corrupt the decoder's table
	}
	if streamErr, ok := errors.AsType[frames.StreamError](err); ok {
		if c.isIdleStream(streamErr.StreamID) {
			return errProtocol
		}
		c.resetStream(streamErr.StreamID, streamErr.Code)
		err = c.credit.resets.consumeCredit(1)
	}
	if err == nil {
		c.waitForOutputSpace()
	}
	return err
}

func isIOError(err error) bool {
	_, isNetworkError := errors.AsType[net.Error](err)
	return isNetworkError || errors.Is(err, io.EOF)
}

// isIdleStream reports whether the client has never opened the stream id.
func (c *Conn) isIdleStream(id uint32) bool { return id > c.maxStreamID || id%2 == 0 }
