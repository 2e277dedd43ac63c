package bodycopy

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"slices"
	"sync"
	"testing"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/httpheader"
)

type noopHolder struct{}

func (noopHolder) IsIdle() bool    { return false }
func (noopHolder) IsRefused() bool { return false }
func (noopHolder) Evict()          {}

// openAccount returns the only account of a budget, which must be empty after the test.
func openAccount(t *testing.T, limit int64) (*memorybudget.Budget, *memorybudget.Account) {
	t.Helper()
	budget := memorybudget.New(limit)
	t.Cleanup(func() {
		if reserved, count := budget.Stats().Reserved, largeBuffersInUse.Load(); reserved != 0 || count != 0 {
			t.Errorf("%d bytes and %d large buffers remain, expected none", reserved, count)
		}
	})
	return budget, budget.OpenAccount(netip.IPv6Loopback(), noopHolder{})
}

// A messageSource is not ready between its messages, and returns err after the last.
type messageSource struct {
	messages [][]byte
	unread   []byte
	err      error
	onRead   func(bufferSize int)
}

func (s *messageSource) IsReady() bool           { return len(s.unread) > 0 }
func (*messageSource) Trailers() httpheader.List { return httpheader.List{{Name: "A", Value: "b"}} }

func (s *messageSource) Read(p []byte) (int, error) {
	if s.onRead(len(p)); len(s.unread) == 0 {
		if len(s.messages) == 0 {
			return 0, s.err
		}
		s.unread, s.messages = s.messages[0], s.messages[1:]
	}
	n := copy(p, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

type recordingSink struct {
	body     []byte
	isEnded  bool
	trailers httpheader.List
	err      error
}

func (s *recordingSink) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	s.body, s.isEnded, s.trailers = append(s.body, data...), isLast, trailers
	if len(data) == 0 {
		return nil
	}
	return s.err
}

func TestBufferAdaptsToThroughputAndIsReserved(t *testing.T) {
	for name, test := range map[string]struct {
		budgetLimit, sizeHint int64
		messageSizes          []int
		// expectedSizes are the sizes of successive buffers. The last buffer is used for the read
		// that returns io.EOF.
		expectedSizes []int
	}{
		"small events":             {1 << 20, 0, []int{100, 2000, 100}, []int{smallSize}},
		"idle after a large event": {1 << 20, 0, []int{50_000}, []int{smallSize, largeSize, smallSize}},
		"medium body":              {1 << 20, 5000, []int{5000}, []int{mediumSize}},
		"large body":               {1 << 20, 400_000, []int{200_000, 200_000}, []int{largeSize}},
		"large body slows down":    {1 << 20, 203_010, []int{200_000, 3000, 10}, []int{largeSize, mediumSize, smallSize}},
		"large buffer denied":      {2 * mediumSize, 90_000, []int{90_000}, []int{mediumSize}},
		"every buffer denied":      {0, 90_000, []int{90_000}, []int{smallSize}},
	} {
		t.Run(name, func(t *testing.T) {
			budget, account := openAccount(t, test.budgetLimit)
			var sizes []int
			src := &messageSource{err: io.EOF, onRead: func(size int) {
				sizes = append(sizes, size)
				if reserved := int(budget.Stats().Reserved); size == smallSize && reserved != 0 || size > smallSize && reserved != size {
					t.Errorf("a buffer of %d bytes has reserved %d", size, reserved)
				}
			}}
			for _, size := range test.messageSizes {
				src.messages = append(src.messages, bytes.Repeat([]byte("1234567"), size)[:size])
			}
			expected, dst := slices.Concat(src.messages...), &recordingSink{}
			n, readErr, writeErr := Copy(dst, src, Options{Account: account, SizeHint: test.sizeHint})
			if readErr != nil || writeErr != nil || n != int64(len(expected)) || !bytes.Equal(dst.body, expected) || !dst.isEnded || len(dst.trailers) != 1 {
				t.Errorf("Copy = %d, %v, %v; expected %d intact bytes and a trailer", n, readErr, writeErr, len(expected))
			}
			if sizes = slices.Compact(sizes); !slices.Equal(sizes, test.expectedSizes) {
				t.Errorf("buffer sizes %v, expected %v", sizes, test.expectedSizes)
			}
		})
	}
}

func TestLargeBufferCountIsBounded(t *testing.T) {
	const extraCount = 50
	budget, account := openAccount(t, 1<<30)
	var reading, copies sync.WaitGroup
	release := make(chan struct{})
	for range maxLargeBuffers + extraCount {
		reading.Add(1)
		src := &messageSource{err: io.EOF, onRead: func(int) { reading.Done(); <-release }}
		copies.Go(func() { _, _, _ = Copy(&recordingSink{}, src, Options{Account: account, SizeHint: 1 << 20}) })
	}
	reading.Wait()
	if reserved, expected := budget.Stats().Reserved, int64(maxLargeBuffers*largeSize+extraCount*mediumSize); reserved != expected {
		t.Errorf("reserved %d bytes, expected %d", reserved, expected)
	}
	close(release)
	copies.Wait()
}

func TestFailedCopyAttributesErrorAndDoesNotEndMessage(t *testing.T) {
	_, account := openAccount(t, 1<<20)
	for _, expected := range [][2]error{{io.ErrUnexpectedEOF, nil}, {nil, io.ErrClosedPipe}} {
		src, dst := &messageSource{messages: [][]byte{{1}}, err: expected[0], onRead: func(int) {}}, &recordingSink{err: expected[1]}
		_, readErr, writeErr := Copy(dst, src, Options{Account: account, SizeHint: 1 << 20})
		if !errors.Is(readErr, expected[0]) || !errors.Is(writeErr, expected[1]) || dst.isEnded {
			t.Errorf("errors %v and %v, ended %t; expected %v and no end", readErr, writeErr, dst.isEnded, expected)
		}
	}
}
