package http1

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
)

func TestResizeKeepsInput(t *testing.T) {
	// The readers share the pools, so each would read the other's bytes if a buffer were aliased.
	random := rand.New(rand.NewPCG(1, 0))
	var readers [2]Reader
	var unread [2][]byte
	for i := range readers {
		unread[i] = make([]byte, 1<<20)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(unread[i])
		readers[i] = NewReader(bytes.NewReader(unread[i]))
	}
	for step := range 1000 {
		r, size := &readers[step%2], []int{MinBufferSize, BufferSize, MaxHeadBytes}[random.IntN(3)]
		address, bufferedCount, expectedSize := r.Reader, r.Buffered(), size
		if bufferedCount > size {
			expectedSize = r.Size()
		}
		if r.Resize(size); r.Reader != address || r.Size() != expectedSize || r.Buffered() != bufferedCount {
			t.Fatalf("step %d: size %d with %d bytes buffered, expected %d with %d at the same address", step, r.Size(), r.Buffered(), expectedSize, bufferedCount)
		}
		// Some reads leave MinBufferSize-1 to MinBufferSize+1 bytes buffered.
		length := random.IntN(500)
		if random.IntN(4) == 0 {
			length = max(bufferedCount-MinBufferSize+random.IntN(3)-1, 0)
		}
		data := make([]byte, min(length, len(unread[step%2])))
		if _, err := io.ReadFull(r, data); err != nil || !bytes.HasPrefix(unread[step%2], data) {
			t.Fatalf("step %d: the input changed, or error %v", step, err)
		}
		unread[step%2] = unread[step%2][len(data):]
	}
}
