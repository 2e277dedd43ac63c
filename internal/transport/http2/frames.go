package http2

import (
	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/limiter/clock"
)

// This file handles each type of frame. Its methods require Conn.mu. They return a
// frames.StreamError to reset a stream, and any other error to end the connection.

func newStreamError(id uint32, code frames.ErrCode) error {
	return frames.StreamError{StreamID: id, Code: code}
}

func (c *Conn) handleFrame(frame frames.Frame) error {
	switch f := frame.(type) {
	case *frames.HeadersFrame:
		return c.handleHeaders(f)
	case *frames.ContinuationFrame:
		return c.appendHeaderFragment(f.HeaderBlockFragment(), f.HeadersEnded())
	case *frames.DataFrame:
		return c.handleData(f)
	case *frames.WindowUpdateFrame:
		return c.handleWindowUpdate(f)
	}
	if err := c.credit.frames.consumeCredit(1); err != nil {
		return err
	}
	switch f := frame.(type) {
	case *frames.RSTStreamFrame:
		return c.handleReset(f)
	case *frames.SettingsFrame:
		return c.handleSettings(f)
	case *frames.PingFrame:
		c.handlePing(f)
	case *frames.PriorityFrame: // priorities are otherwise ignored
		if f.StreamDep == f.StreamID {
			return newStreamError(f.StreamID, frames.ErrCodeProtocol)
		}
	case *frames.GoAwayFrame:
		c.startGoAway()
	case *frames.PushPromiseFrame:
		return errProtocol
	}
	return nil
}

func (c *Conn) handleReset(f *frames.RSTStreamFrame) error {
	if c.isIdleStream(f.StreamID) {
		return errProtocol
	}
	s := c.streams[f.StreamID]
	if s == nil {
		c.cancelDeferredReset(f.StreamID)
		return nil
	}
	c.abortStream(s)
	return c.credit.resets.consumeCredit(1)
}

func (c *Conn) handlePing(f *frames.PingFrame) {
	switch {
	case !f.IsAck():
		_ = c.output.framer.WritePing(true, f.Data)
	case f.Data == goAwayPing && c.goAway.stage == goAwayAnnounced:
		c.finishGoAway()
	}
}

func (c *Conn) handleSettings(f *frames.SettingsFrame) error {
	if f.IsAck() {
		return nil
	}
	if err := c.credit.frames.consumeCredit(f.NumSettings()); err != nil {
		return err
	}
	oldWindow := c.initialSendWindow
	err := f.ForeachSetting(func(setting frames.Setting) error {
		if setting.ID == frames.SettingInitialWindowSize {
			c.initialSendWindow = int64(setting.Val)
		}
		return setting.Valid()
	})
	if err != nil {
		return err
	}
	if delta := c.initialSendWindow - oldWindow; delta != 0 {
		for _, s := range c.streams {
			if s.sendWindow += delta; s.sendWindow > maxWindow {
				return errFlowControl
			}
			if s.sendWindow > 0 && s.stalledAt != 0 {
				s.changed.Broadcast()
			}
		}
	}
	return c.output.framer.WriteSettingsAck()
}

func (c *Conn) handleWindowUpdate(f *frames.WindowUpdateFrame) error {
	if err := c.credit.chargeWindowUpdate(f.Increment); err != nil {
		return err
	}
	switch s := c.streams[f.StreamID]; {
	case f.StreamID == 0:
		if c.sendWindow == 0 {
			c.windowOpenedAt = clock.GetUptime()
		}
		if c.sendWindow += int64(f.Increment); c.sendWindow > maxWindow {
			return errFlowControl
		}
		c.windowOpened.Signal()
	case c.isIdleStream(f.StreamID):
		return errProtocol
	case s != nil:
		if s.sendWindow += int64(f.Increment); s.sendWindow > maxWindow {
			return newStreamError(s.id, frames.ErrCodeFlowControl)
		}
		s.changed.Broadcast()
	}
	return nil
}

func (c *Conn) handleData(f *frames.DataFrame) error {
	if c.isIdleStream(f.StreamID) {
		return errProtocol
	}
	length, data := int(f.Length), f.Data()
	if !c.receiveWindow.tryReserve(length) {
		return errFlowControl
	}
	s := c.streams[f.StreamID]
	var err error
	switch {
	case s == nil && c.ignoresStream(f.StreamID):
		if err = c.credit.chargeDiscardedData(len(data)); f.StreamEnded() {
			c.cancelDeferredReset(f.StreamID)
		}
	case s == nil || s.requestEnded:
		err = newStreamError(f.StreamID, frames.ErrCodeStreamClosed)
	default:
		if err = s.receiveData(data, length, f.StreamEnded()); err != nil {
			break
		}
		s.returnWindow(length - len(data)) // return the padding's flow-control credit immediately
		if len(data) == 0 && !f.StreamEnded() {
			return c.credit.frames.consumeCredit(1)
		}
		return nil
	}
	c.returnConnWindow(length)
	return err
}

func (c *Conn) handleHeaders(f *frames.HeadersFrame) error {
	c.decoder.block = headerBlock{
		streamID: f.StreamID, endsStream: f.StreamEnded(),
		hasSelfDependency: f.HasPriority() && f.Priority.StreamDep == f.StreamID,
	}
	if f.HeadersEnded() {
		return c.handleHeaderBlock(f.HeaderBlockFragment())
	}
	c.startHeaderTimeout()
	return c.appendHeaderFragment(f.HeaderBlockFragment(), false)
}

// appendHeaderFragment buffers a header block that spans frames. The HPACK decoder could
// buffer the fragments, but would keep its buffer for the life of the connection.
func (c *Conn) appendHeaderFragment(fragment []byte, isLast bool) error {
	const maxBlockSize = 2 * MaxHeaderListSize // a slightly oversized section still receives a 431 response
	block := &c.decoder.block
	if len(block.fragments)+len(fragment) > maxBlockSize || !c.opts.Account.Reserve(2*int64(len(fragment))) {
		return errExcessiveLoad
	}
	block.fragments = append(block.fragments, fragment...)
	if !isLast {
		return c.credit.frames.consumeCredit(1)
	}
	fragments := block.fragments
	block.fragments, c.timeouts.headerDeadline = nil, 0
	defer c.opts.Account.Release(2 * int64(len(fragments)))
	defer c.decoder.releaseInput()
	return c.handleHeaderBlock(fragments)
}

func (c *Conn) handleHeaderBlock(encoded []byte) error {
	d := &c.decoder
	if err := d.decodeBlock(encoded); err != nil {
		return frames.ConnectionError(frames.ErrCodeCompression)
	}
	defer d.clearSection()
	id := d.block.streamID
	if s := c.streams[id]; s != nil {
		return s.receiveTrailers(d)
	}
	switch {
	case id%2 == 0:
		return errProtocol
	case id > c.maxStreamID:
		c.maxStreamID = id
	case !c.ignoresStream(id):
		return errProtocol
	}
	if c.ignoresStream(id) {
		c.credit.discardableBytes = connReceiveWindow
		return c.credit.resets.consumeCredit(1)
	}
	if d.block.hasSelfDependency || !d.validateRequest() {
		return newStreamError(id, frames.ErrCodeProtocol)
	}
	if !c.openStream(id, &d.request, d.size, d.block.endsStream) {
		return newStreamError(id, frames.ErrCodeRefusedStream)
	}
	return nil
}

// ignoresStream reports whether the client may have sent frames on the closed stream id
// before it received the server's RST_STREAM or final GOAWAY.
func (c *Conn) ignoresStream(id uint32) bool {
	return c.goAway.stage == goAwayFinal && id > c.goAway.lastStreamID || c.resetIDs.contains(id)
}
