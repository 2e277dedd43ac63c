package http2

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http/httpguts"
	frames "golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/httpheader"
)

const (
	testIdleTimeout   = time.Minute
	testHeaderTimeout = 10 * time.Second
	testWriteTimeout  = 30 * time.Second
	largeBudget       = 1 << 30
)

// A peer is the client of one Conn, over a pipe in a synctest bubble. It fails the test if
// the server's output is invalid or exceeds a window.
type peer struct {
	*frames.Framer
	t       *testing.T
	server  *Conn
	budget  *memorybudget.Budget
	account *memorybudget.Account
	socket  net.Conn
	encoder *hpack.Encoder
	block   bytes.Buffer
	nextID  uint32
	// writeErr is the first error of a write to the server.
	writeErr error

	served, unblocked                         chan struct{}
	startCount, handlerCount, maxHandlerCount atomic.Int64
	// readGate is held while the peer does not read.
	readGate chan struct{}

	// The test reads these fields after synctest.Wait. mu orders its writes.
	mu             sync.Mutex
	streams        map[uint32]*peerStream
	frameCounts    map[frames.FrameType]int
	goAways        []goAwayRecord
	lastPing       [8]byte
	pendingWindows []int64 // one for each unacknowledged SETTINGS; -1 if it sets no window
	initialWindow  int64
	receiveWindow  int64
	sendWindow     int64
	lastRequest    Request
}

type goAwayRecord struct {
	lastStreamID uint32
	code         frames.ErrCode
}

type peerStream struct {
	status            string
	fields            httpheader.List
	body              []byte
	isEnded, isReset  bool
	resetCode         frames.ErrCode
	grantedBytes      int64
	sendWindow        int64
	isOpenedByRequest bool
}

type noopHolder struct{}

func (noopHolder) IsIdle() bool    { return false }
func (noopHolder) IsRefused() bool { return false }
func (noopHolder) Evict()          {}

type writeTimeoutConn struct{ net.Conn }

func (c writeTimeoutConn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(testWriteTimeout))
	return c.Conn.Write(p)
}

// runPeer runs test after the preface. It then disconnects, and verifies that no reservation
// or handler remains; synctest verifies that no goroutine leaks.
func runPeer(t *testing.T, budgetLimit int64, test func(p *peer)) {
	t.Helper()
	runPeerWithoutPreface(t, budgetLimit, func(p *peer) {
		_, _ = io.WriteString(p, frames.ClientPreface)
		p.sendSettings()
		synctest.Wait()
		test(p)
	})
}

func runPeerWithoutPreface(t *testing.T, budgetLimit int64, test func(p *peer)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Hour - clock.GetUptime()) // a bubble's clock starts before the process did
		clientSocket, serverSocket := net.Pipe()
		p := &peer{
			t: t, budget: memorybudget.New(budgetLimit), socket: clientSocket, nextID: 1,
			served: make(chan struct{}), unblocked: make(chan struct{}), readGate: make(chan struct{}, 1),
			streams: map[uint32]*peerStream{}, frameCounts: map[frames.FrameType]int{},
			initialWindow: initialWindow, receiveWindow: initialWindow, sendWindow: initialWindow,
		}
		p.Framer, p.encoder = frames.NewFramer(p, nil), hpack.NewEncoder(&p.block)
		p.AllowIllegalWrites, p.account = true, p.budget.OpenAccount(netip.IPv6Loopback(), noopHolder{})
		_ = serverSocket.SetReadDeadline(time.Now().Add(testHeaderTimeout))
		p.server = NewConn(writeTimeoutConn{serverSocket}, bufio.NewReader(serverSocket), Options{
			IdleTimeout: testIdleTimeout, HeaderTimeout: testHeaderTimeout, Account: p.account, NewHandler: p.newHandler,
		})
		go func() {
			p.server.Serve()
			close(p.served)
			_ = serverSocket.Close()
		}()
		go p.readFrames()
		defer func() {
			_ = clientSocket.Close()
			close(p.unblocked)
			<-p.served
			assertEqual(t, "reserved bytes after Serve", p.getReserved(), 0)
			assertEqual(t, "handlers that were not closed", p.handlerCount.Load(), 0)
		}()
		test(p)
	})
}

func assertEqual[T comparable](t *testing.T, name string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s: got %v, expected %v", name, actual, expected)
	}
}

func assertAtMost[T int | int64](t *testing.T, name string, actual, limit T) {
	t.Helper()
	if actual > limit {
		t.Errorf("%s: got %d, expected at most %d", name, actual, limit)
	}
}

// Write fails if the server does not read for a virtual second.
func (p *peer) Write(data []byte) (n int, err error) {
	if p.writeErr == nil {
		_ = p.socket.SetWriteDeadline(time.Now().Add(time.Second))
		n, p.writeErr = p.socket.Write(data)
	}
	return n, p.writeErr
}

func (p *peer) getReserved() int64 { return p.budget.Stats().Reserved }

// stopReading takes effect after the next frame.
func (p *peer) stopReading()   { p.readGate <- struct{}{} }
func (p *peer) resumeReading() { <-p.readGate }

func (p *peer) readFrames() {
	reader := frames.NewFramer(nil, p.socket)
	reader.SetMaxReadFrameSize(maxFrameSize)
	reader.ReadMetaHeaders = hpack.NewDecoder(initialTableSize, nil)
	for {
		frame, err := reader.ReadFrame()
		if err != nil {
			if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.ErrClosedPipe) {
				p.t.Errorf("invalid output: %v: %v", err, reader.ErrorDetail())
			}
			return
		}
		p.recordFrame(frame)
		select {
		case p.readGate <- struct{}{}:
			<-p.readGate
		case <-p.unblocked:
			return
		}
	}
}

// getStreamLocked returns the record of a stream, which it creates if necessary.
func (p *peer) getStreamLocked(id uint32) *peerStream {
	if p.streams[id] == nil {
		p.streams[id] = &peerStream{sendWindow: streamReceiveWindow}
	}
	return p.streams[id]
}

func (p *peer) recordFrame(frame frames.Frame) {
	p.mu.Lock()
	defer p.mu.Unlock()
	header := frame.Header()
	p.frameCounts[header.Type]++
	s := p.getStreamLocked(header.StreamID)
	if header.StreamID != 0 && header.Type != frames.FrameRSTStream && (s.isEnded || s.isReset || !s.isOpenedByRequest) {
		p.t.Errorf("%v on a stream that is not open", header)
	}
	switch f := frame.(type) {
	case *frames.MetaHeadersFrame:
		if s.isEnded = f.StreamEnded(); s.status == "" {
			s.status = f.PseudoValue("status")
		}
		for _, field := range f.RegularFields() {
			s.fields.Add(field.Name, field.Value)
		}
	case *frames.DataFrame:
		s.body, s.isEnded = append(s.body, f.Data()...), f.StreamEnded()
		p.receiveWindow -= int64(f.Length)
		if window := p.initialWindow + s.grantedBytes - int64(len(s.body)); s.status == "" || f.Length > 0 && min(window, p.receiveWindow) < 0 {
			p.t.Errorf("%v after status %q leaves windows of %d (stream) and %d (connection)", header, s.status, window, p.receiveWindow)
		}
	case *frames.RSTStreamFrame:
		if !s.isReset {
			s.isReset, s.resetCode = true, f.ErrCode
		}
	case *frames.WindowUpdateFrame:
		if header.StreamID == 0 {
			p.sendWindow += int64(f.Increment)
		} else {
			s.sendWindow += int64(f.Increment)
		}
		assertAtMost(p.t, "connection window", p.sendWindow, connReceiveWindow)
		assertAtMost(p.t, "stream window", s.sendWindow, streamReceiveWindow)
	case *frames.SettingsFrame:
		if f.IsAck() {
			if p.pendingWindows[0] >= 0 {
				p.initialWindow = p.pendingWindows[0]
			}
			p.pendingWindows = p.pendingWindows[1:]
		}
	case *frames.PingFrame:
		p.lastPing = f.Data
	case *frames.GoAwayFrame:
		if count := len(p.goAways); count > 0 && f.LastStreamID > p.goAways[count-1].lastStreamID {
			p.t.Errorf("GOAWAY raises the last stream ID to %d after %v", f.LastStreamID, p.goAways)
		}
		p.goAways = append(p.goAways, goAwayRecord{f.LastStreamID, f.ErrCode})
	}
}

func (p *peer) sendSettings(settings ...frames.Setting) {
	window := int64(-1)
	for _, setting := range settings {
		if setting.ID == frames.SettingInitialWindowSize {
			window = int64(setting.Val)
		}
	}
	p.mu.Lock()
	p.pendingWindows = append(p.pendingWindows, window)
	p.mu.Unlock()
	_ = p.WriteSettings(settings...)
}

func (p *peer) setInitialWindow(size uint32) {
	p.sendSettings(frames.Setting{ID: frames.SettingInitialWindowSize, Val: size})
}

func (p *peer) grantWindow(id, increment uint32) {
	p.mu.Lock()
	if id == 0 {
		p.receiveWindow += int64(increment)
	} else {
		p.getStreamLocked(id).grantedBytes += int64(increment)
	}
	p.mu.Unlock()
	_ = p.WriteWindowUpdate(id, increment)
}

// sendData sends one frame, which is padded if padding is not nil.
func (p *peer) sendData(id uint32, endsStream bool, data, padding []byte) {
	length := int64(len(data))
	if padding != nil {
		length += int64(1 + len(padding))
	}
	p.mu.Lock()
	p.sendWindow -= length
	p.getStreamLocked(id).sendWindow -= length
	p.mu.Unlock()
	_ = p.WriteDataPadded(id, endsStream, data, padding)
}

// encodeFields takes alternating names and values.
func (p *peer) encodeFields(fields ...string) []byte {
	p.block.Reset()
	for i := 0; i < len(fields); i += 2 {
		_ = p.encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1]})
	}
	return p.block.Bytes()
}

func (p *peer) sendBlock(id uint32, endsStream bool, block []byte, fragmentSize int) {
	p.mu.Lock()
	p.getStreamLocked(id).isOpenedByRequest = true
	p.mu.Unlock()
	n := min(len(block), fragmentSize)
	_ = p.WriteHeaders(frames.HeadersFrameParam{StreamID: id, BlockFragment: block[:n], EndStream: endsStream, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), fragmentSize)
		_ = p.WriteContinuation(id, n == len(block), block[:n])
	}
}

func (p *peer) allocateID() uint32 {
	p.nextID += 2
	return p.nextID - 2
}

func (p *peer) sendFields(endsStream bool, fields ...string) (id uint32) {
	id = p.allocateID()
	p.sendBlock(id, endsStream, p.encodeFields(fields...), maxFrameSize)
	return id
}

func newRequestFields(path string, extra ...string) []string {
	return append([]string{":method", "POST", ":scheme", "http", ":authority", "example.test", ":path", path}, extra...)
}

func (p *peer) sendRequest(path string, extra ...string) (id uint32) {
	return p.sendFields(true, newRequestFields(path, extra...)...)
}

func (p *peer) startUpload(path string, extra ...string) (id uint32) {
	return p.sendFields(false, newRequestFields(path, extra...)...)
}

// waitForStream returns the state of a stream once every server goroutine is blocked.
func (p *peer) waitForStream(id uint32) peerStream {
	synctest.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	return *p.getStreamLocked(id)
}

func (p *peer) isClosed() bool {
	synctest.Wait()
	select {
	case <-p.served:
		return true
	default:
		return false
	}
}

func (p *peer) assertResponse(id uint32, expectedBody []byte) {
	p.t.Helper()
	if s := p.waitForStream(id); s.status != "200" || !s.isEnded || !bytes.Equal(s.body, expectedBody) {
		p.t.Errorf("stream %d: status %q, ended %t, reset %v, %d bytes; expected 200 with %d matching bytes (GOAWAY %v)",
			id, s.status, s.isEnded, s.resetCode, len(s.body), len(expectedBody), p.goAways)
	}
}

func (p *peer) assertUsable() {
	p.t.Helper()
	p.assertResponse(p.sendRequest("/ok"), nil)
}

func (p *peer) assertReset(id uint32, expected frames.ErrCode) {
	p.t.Helper()
	if s := p.waitForStream(id); !s.isReset || s.resetCode != expected {
		p.t.Errorf("stream %d: reset %t with %v, expected %v (GOAWAY %v)", id, s.isReset, s.resetCode, expected, p.goAways)
	}
}

func (p *peer) assertGoAway(expected frames.ErrCode) {
	p.t.Helper()
	if synctest.Wait(); len(p.goAways) == 0 || p.goAways[len(p.goAways)-1].code != expected {
		p.t.Errorf("got GOAWAY %v, expected %v", p.goAways, expected)
	}
}

// measureHeap returns the size of the live heap, without the contents of pools.
func measureHeap() int64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// testData has a prime period, so that a misplaced chunk or frame changes it.
var testData = func() []byte {
	data := make([]byte, 4<<20)
	for i := range data {
		data[i] = byte(i % 251)
	}
	return data
}()

// A testHandler selects its behaviour by the request's path.
type testHandler struct {
	peer    *peer
	stream  *Stream
	aborted chan struct{}
}

func (p *peer) newHandler(s *Stream) Handler {
	p.maxHandlerCount.Store(max(p.maxHandlerCount.Load(), p.handlerCount.Add(1)))
	return &testHandler{peer: p, stream: s, aborted: make(chan struct{})}
}

func (h *testHandler) Abort() { close(h.aborted) } // panics if an aborted handler is reused
func (h *testHandler) Close() { h.peer.handlerCount.Add(-1) }

func (h *testHandler) ServeStream() bool {
	s, p := h.stream, h.peer
	p.startCount.Add(1)
	if s.IsTooLarge {
		_ = s.WritePart(&Part{Status: 431, IsLast: true})
		return true
	}
	if !isWellFormed(&s.Request) {
		p.t.Errorf("a handler received the malformed request %+v", s.Request)
	}
	action, argument, _ := strings.Cut(strings.TrimPrefix(s.Target, "/"), "/")
	size, _ := strconv.Atoi(argument)
	switch action {
	case "wait":
		<-h.aborted
	case "ignore-abort":
		<-p.unblocked
	case "no-response":
	case "data":
		_ = s.WritePart(&Part{Status: 200, Data: testData[:size], IsLast: true})
	case "header":
		_ = s.WritePart(&Part{Status: 200, Header: httpheader.List{{Name: "X-Large", Value: strings.Repeat("~", size)}}, IsLast: true})
	case "echo":
		h.echoBody()
	case "record":
		p.mu.Lock()
		p.lastRequest = s.Request
		p.lastRequest.Header = append(httpheader.List(nil), s.Header...)
		p.mu.Unlock()
		fallthrough
	default:
		_ = s.WritePart(&Part{Status: 200, IsLast: true})
	}
	return true
}

func (h *testHandler) echoBody() {
	s, buffer := h.stream, make([]byte, 5000)
	var length int64
	for err := s.WritePart(&Part{Status: 200}); err == nil; {
		n, readErr := s.Read(buffer)
		part := Part{Data: buffer[:n], IsLast: errors.Is(readErr, io.EOF)}
		if length += int64(n); s.ContentLength >= 0 && (length > s.ContentLength || part.IsLast && length != s.ContentLength) {
			h.peer.t.Errorf("a handler read %d bytes with a Content-Length of %d", length, s.ContentLength)
		}
		if part.IsLast {
			part.Trailers = s.Trailers()
		} else if readErr != nil {
			return
		}
		if err = s.WritePart(&part); part.IsLast {
			return
		}
	}
}

func isWellFormed(r *Request) bool {
	for _, f := range r.Header {
		switch f.Name {
		case "Connection", "Keep-Alive", "Proxy-Connection", "Transfer-Encoding", "Upgrade", "Host", "Content-Length":
			return false
		}
		if !httpguts.ValidHeaderFieldName(f.Name) || strings.ContainsAny(f.Value, "\x00\r\n") {
			return false
		}
	}
	if r.Method == http.MethodConnect {
		return r.Target == "" && r.Authority != ""
	}
	return httpguts.ValidHeaderFieldName(r.Method) && (r.Target == "*" || strings.HasPrefix(r.Target, "/")) &&
		!strings.ContainsAny(r.Target, "\x00\t\r\n") && !strings.ContainsAny(r.Authority, "\x00\r\n") && r.ContentLength >= -1
}
