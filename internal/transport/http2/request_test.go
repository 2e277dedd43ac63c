package http2

import (
	"fmt"
	"testing"

	frames "golang.org/x/net/http2"
)

func TestMalformedRequestStartsNoHandler(t *testing.T) {
	for name, fields := range map[string][]string{
		"no fields":                 {},
		"no method":                 {":scheme", "http", ":path", "/"},
		"no scheme":                 {":method", "GET", ":path", "/"},
		"no path":                   {":method", "GET", ":scheme", "http"},
		"unknown scheme":            {":method", "GET", ":scheme", "http://a/?", ":path", "/"},
		"space in method":           {":method", "GET /admin", ":scheme", "http", ":path", "/"},
		"CRLF in authority":         {":method", "GET", ":scheme", "http", ":path", "/", ":authority", "a\r\nb: c"},
		"late pseudo-header":        {":method", "GET", ":scheme", "http", "a", "b", ":path", "/"},
		"CONNECT with a path":       {":method", "CONNECT", ":authority", "a:1", ":path", "/"},
		"CONNECT with empty path":   {":method", "CONNECT", ":authority", "a:1", ":path", ""},
		"CONNECT without authority": {":method", "CONNECT"},
		"empty path":                newRequestFields(""),
		"absolute path":             newRequestFields("http://a/"),
		"CRLF in path":              newRequestFields("/\r\na: b"),
		"tab in path":               newRequestFields("/a\tb"),
		"repeated path":             newRequestFields("/", ":path", "/"),
		"status":                    newRequestFields("/", ":status", "200"),
		"protocol":                  newRequestFields("/", ":protocol", "websocket"),
		"empty name":                newRequestFields("/", "", "b"),
		"upper-case name":           newRequestFields("/", "Name", "b", "valid", "c"),
		"colon in name":             newRequestFields("/", "a:b", "c"),
		"LF in value":               newRequestFields("/", "a", "b\nc: d"),
		"NUL in value":              newRequestFields("/", "a", "b\x00"),
		"connection":                newRequestFields("/", "connection", "close"),
		"transfer-encoding":         newRequestFields("/", "transfer-encoding", "chunked"),
		"upgrade":                   newRequestFields("/", "upgrade", "websocket"),
		"te":                        newRequestFields("/", "te", "gzip"),
		"repeated host":             newRequestFields("/", "host", "a", "host", "b"),
		"signed length":             newRequestFields("/", "content-length", "+0"),
		"overflowing length":        newRequestFields("/", "content-length", "18446744073709551616"),
		"different lengths":         newRequestFields("/", "content-length", "1", "content-length", "0"),
		"length without a body":     newRequestFields("/", "content-length", "1"),
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				p.assertReset(p.sendFields(true, fields...), frames.ErrCodeProtocol)
				assertEqual(p.t, "handler starts", p.startCount.Load(), 0)
				assertEqual(p.t, "reserved bytes", p.getReserved(), 0)
				p.assertUsable()
			})
		})
	}
}

func TestReusedWorkerRetainsNoPreviousRequestState(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		id := p.startUpload("/record", "cookie", "a=1", "x-key", " k ", "cookie", "b=2", "host", "other", "content-length", "9")
		p.sendData(id, false, testData[:5], nil)
		p.assertResponse(id, nil)
		assertEqual(p.t, "request", fmt.Sprint(p.lastRequest), "{POST example.test /record [{X-Key k} {Cookie a=1; b=2}] 9 true false}")
		p.assertResponse(p.sendFields(true, ":method", "GET", ":scheme", "https", ":path", "/record"), nil)
		assertEqual(p.t, "request", fmt.Sprint(p.lastRequest), "{GET  /record [] 0 false false}")

		newID := p.startUpload("/echo")
		p.sendData(id, true, testData[:4], nil)
		_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
		p.sendData(newID, false, []byte("new"), nil)
		p.sendBlock(newID, true, p.encodeFields("checksum", "1"), 2)
		p.assertResponse(newID, []byte("new"))
		assertEqual(p.t, "trailers", fmt.Sprint(p.waitForStream(newID).fields), "[{checksum 1}]")
		assertEqual(p.t, "handlers", p.maxHandlerCount.Load(), 1)
	})
}

func TestMalformedBodyResetsStream(t *testing.T) {
	sendTrailers := func(length int, endsStream bool, fields ...string) func(*peer, uint32) {
		return func(p *peer, id uint32) {
			p.sendData(id, false, testData[:length], nil)
			p.sendBlock(id, endsStream, p.encodeFields(fields...), maxFrameSize)
		}
	}
	for name, send := range map[string]func(p *peer, id uint32){
		"long body":               func(p *peer, id uint32) { p.sendData(id, false, testData[:6], nil) },
		"short body":              func(p *peer, id uint32) { p.sendData(id, true, testData[:4], nil) },
		"padding is not content":  func(p *peer, id uint32) { p.sendData(id, true, testData[:3], []byte{0}) },
		"trailers after too few":  sendTrailers(4, true, "a", "b"),
		"trailers without an end": sendTrailers(5, false, "a", "b"),
		"pseudo-header trailer":   sendTrailers(5, true, ":path", "/"),
		"CRLF in a trailer":       sendTrailers(5, true, "a", "b\r\n\r\nGET /"),
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				id := p.startUpload("/echo", "content-length", "5")
				send(p, id)
				p.assertReset(id, frames.ErrCodeProtocol)
				assertEqual(p.t, "response ended", p.waitForStream(id).isEnded, false)
				assertEqual(p.t, "reserved bytes", p.getReserved(), 0)
				p.assertUsable()
			})
		})
	}
}

func TestConnectionErrors(t *testing.T) {
	sendRaw := func(frameType frames.FrameType, flags frames.Flags, id uint32, payload ...byte) func(*peer) {
		return func(p *peer) { _ = p.WriteRawFrame(frameType, flags, id, payload) }
	}
	for name, test := range map[string]struct {
		send     func(p *peer)
		expected frames.ErrCode
	}{
		"oversized frame":         {sendRaw(frames.FrameData, 0, 3, testData[:maxFrameSize+1]...), frames.ErrCodeFrameSize},
		"missing pad length":      {sendRaw(frames.FrameData, frames.FlagDataPadded, 3), frames.ErrCodeFrameSize},
		"excess HEADERS padding":  {sendRaw(frames.FrameHeaders, frames.FlagHeadersPadded, 5, 9), frames.ErrCodeProtocol},
		"invalid HPACK index":     {sendRaw(frames.FrameHeaders, frames.FlagHeadersEndHeaders, 5, 0xfe), frames.ErrCodeCompression},
		"even stream":             {sendRaw(frames.FrameHeaders, frames.FlagHeadersEndHeaders, 4), frames.ErrCodeProtocol},
		"decreasing stream":       {sendRaw(frames.FrameHeaders, frames.FlagHeadersEndHeaders, 1), frames.ErrCodeProtocol},
		"DATA on idle stream":     {sendRaw(frames.FrameData, 0, 5), frames.ErrCodeProtocol},
		"reset of idle stream":    {sendRaw(frames.FrameRSTStream, 0, 5, 0, 0, 0, 0), frames.ErrCodeProtocol},
		"unexpected CONTINUATION": {sendRaw(frames.FrameContinuation, 0, 3), frames.ErrCodeProtocol},
		"window overflow":         {func(p *peer) { p.grantWindow(0, maxWindow) }, frames.ErrCodeFlowControl},
		"overflow by SETTINGS":    {func(p *peer) { p.grantWindow(3, 1); p.setInitialWindow(maxWindow) }, frames.ErrCodeFlowControl},
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				p.allocateID()
				p.startUpload("/wait")
				test.send(p)
				p.assertGoAway(test.expected)
				assertEqual(p.t, "closed", p.isClosed(), true)
			})
		})
	}
}
