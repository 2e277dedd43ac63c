package http2

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/transport/httpheader"
)

// openBlockedStream returns a stream whose handler blocks, so that the test can call the
// stream's methods.
func (p *peer) openBlockedStream() (*Stream, uint32) {
	id := p.startUpload("/ignore-abort")
	synctest.Wait()
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	return p.server.streams[id], id
}

func TestBlockedReaderIsWoken(t *testing.T) {
	for name, test := range map[string]struct {
		wake     func(p *peer, s *Stream)
		expected error
	}{
		"end of body":     {func(p *peer, _ *Stream) { p.sendData(1, true, nil, nil) }, io.EOF},
		"interruption":    {func(_ *peer, s *Stream) { s.SetReadInterrupted(true) }, os.ErrDeadlineExceeded},
		"end of response": {func(_ *peer, s *Stream) { _ = s.WritePart(&Part{Status: 429, IsLast: true}) }, os.ErrDeadlineExceeded},
		"reset":           {func(p *peer, _ *Stream) { _ = p.WriteRSTStream(1, frames.ErrCodeCancel) }, errStreamAborted},
		"disconnection":   {func(p *peer, _ *Stream) { _ = p.socket.Close() }, errStreamAborted},
	} {
		t.Run(name, func(t *testing.T) {
			runPeer(t, largeBudget, func(p *peer) {
				s, _ := p.openBlockedStream()
				result := make(chan error, 1)
				go func() {
					s.WaitForBody()
					_, err := s.Read(make([]byte, 1))
					result <- err
				}()
				synctest.Wait()
				assertEqual(p.t, "ready before the event", s.IsReady() || len(result) > 0, false)
				test.wake(p, s)
				assertEqual(p.t, "error of Read", <-result, test.expected)
				_, isComplete := s.GetReceivedSize()
				assertEqual(p.t, "complete", isComplete, errors.Is(test.expected, io.EOF))
			})
		})
	}
}

func TestResponseFieldsAreUnchangedByTableResize(t *testing.T) {
	runPeer(t, largeBudget, func(p *peer) {
		random := rand.New(rand.NewPCG(1, 0))
		for range 100 {
			if random.IntN(5) == 0 {
				p.sendSettings(frames.Setting{ID: frames.SettingHeaderTableSize, Val: random.Uint32N(1 << random.IntN(15))})
			}
			var fields, expected httpheader.List
			for range 20 {
				index, value := random.IntN(2*maxCachedNames), strings.Repeat("v", selectItem([]int{0, 1, 1, 1, 200, 5000}, byte(random.Uint32())))
				fields.Add(fmt.Sprint("X-", index), value)
				expected.Add(fmt.Sprint("x-", index), value)
			}
			s, id := p.openBlockedStream()
			_ = s.WritePart(&Part{Status: 200, Header: fields[:10], IsLast: true, Trailers: fields[10:]})
			if !slices.Equal(p.waitForStream(id).fields, expected) {
				p.t.Fatalf("the fields of stream %d differ from those that were sent", id)
			}
		}
	})
}
