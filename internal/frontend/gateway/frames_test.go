package gateway

import (
	"bytes"
	"cmp"
	"net"

	frames "golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

type field struct{ name, value string }

// A streamSpec is an HTTP/2 request, which may be invalid, and its division into frames.
type streamSpec struct {
	head, trailers []field
	// chunks are the DATA frames. The last frame of any type has END_STREAM.
	chunks []string
	// fragmentSize is the largest payload of a HEADERS or CONTINUATION frame; 0 means 16 KiB.
	fragmentSize int
	padLength    uint8
	priority     frames.PriorityParam
}

// frameConn sends unvalidated HTTP/2 frames. It ignores write errors, as rawConn does.
type frameConn struct {
	*rawConn
	framer   *frames.Framer
	encoder  *hpack.Encoder
	block    bytes.Buffer
	streamID uint32 // of the last stream that was sent
}

func dialFrames(f *fixture, addr string, settings ...frames.Setting) *frameConn {
	f.Helper()
	socket, err := net.Dial("tcp", addr)
	f.requireNoError(err)
	f.Cleanup(func() { socket.Close() })
	c := &frameConn{rawConn: f.newRawConn(socket).sendText(frames.ClientPreface)}
	c.framer, c.encoder = frames.NewFramer(c, c.reader), hpack.NewEncoder(&c.block)
	c.framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_ = c.framer.WriteSettings(settings...)
	return c
}

func (c *frameConn) sendStream(s streamSpec) {
	c.streamID = (c.streamID + 1) | 1
	c.sendSection(s, s.head, s.chunks == nil && s.trailers == nil)
	for i, chunk := range s.chunks {
		var padding []byte
		if s.padLength > 0 {
			padding = make([]byte, s.padLength)
		}
		_ = c.framer.WriteDataPadded(c.streamID, i == len(s.chunks)-1 && s.trailers == nil, []byte(chunk), padding)
	}
	if s.trailers != nil {
		c.sendSection(s, s.trailers, true)
	}
}

func (c *frameConn) sendSection(s streamSpec, fields []field, endsStream bool) {
	for _, f := range fields {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: f.name, Value: f.value})
	}
	fragmentSize := cmp.Or(s.fragmentSize, 16<<10)
	fragment := c.block.Next(fragmentSize)
	_ = c.framer.WriteHeaders(frames.HeadersFrameParam{
		StreamID: c.streamID, BlockFragment: fragment, EndStream: endsStream, EndHeaders: c.block.Len() == 0, PadLength: s.padLength, Priority: s.priority,
	})
	for c.block.Len() > 0 {
		fragment = c.block.Next(fragmentSize)
		_ = c.framer.WriteContinuation(c.streamID, c.block.Len() == 0, fragment)
	}
}

// readResponseHead waits for the last stream to end, and returns its final response head.
// The result is nil if there is none.
func (c *frameConn) readResponseHead() (head map[string]string) {
	for {
		frame, err := c.framer.ReadFrame()
		c.fixture.requireNoError(err)
		header := frame.Header()
		if header.StreamID != c.streamID {
			continue
		}
		if headers, ok := frame.(*frames.MetaHeadersFrame); ok && headers.PseudoValue("status") >= "200" {
			head = make(map[string]string)
			for _, f := range headers.Fields {
				head[f.Name] = f.Value
			}
		}
		if header.Type == frames.FrameRSTStream || header.Flags.Has(frames.FlagDataEndStream) {
			return head
		}
	}
}
