package body

import (
	"errors"
	"io"
	"time"

	"github.com/weir/weir/internal/memorybudget"
)

const (
	minBufferSize = 2 << 10
	// LargeSize is the size in bytes above which a body is large.
	LargeSize = 64 << 10
	// A large body is stalled, and is evicted before active ones, unless it grows by
	// 1/minGrowthDivisor of its size per progressTimeout. A fixed byte rate would let a
	// slow client keep a large reservation cheaply.
	minGrowthDivisor = 16
	progressTimeout  = 3 * time.Second
)

// ErrMemoryBudgetExceeded is returned if the memory for a body cannot be reserved.
var ErrMemoryBudgetExceeded = errors.New("the server has too little free memory to read the body")

// growBuffer returns a copy of buffer with about twice the capacity, and at most maxSize.
// Capacities are maxSize/2^n, so the two buffers together never exceed 1.5 × maxSize.
func growBuffer(buffer []byte, maxSize int64, reservation *memorybudget.Reservation) ([]byte, error) {
	oldSize, newSize := int64(cap(buffer)), maxSize
	for newSize/2 >= max(oldSize+oldSize/2, minBufferSize) {
		newSize /= 2
	}
	if !reservation.Grow(newSize) {
		return buffer, ErrMemoryBudgetExceeded
	}
	defer reservation.Shrink(oldSize)
	return append(make([]byte, 0, newSize), buffer...), nil
}

// ReadAll reads r until EOF or maxSize bytes, and adds the result's capacity to
// reservation. It returns the bytes that it consumed even with an error. length is the
// declared size, or -1. length caps the buffer but is not preallocated, because a client
// can declare any size.
func ReadAll(r io.Reader, length, maxSize int64, reservation *memorybudget.Reservation) (content []byte, err error) {
	defer reservation.SetProgressTimeout(0)
	for progressTarget := LargeSize; int64(len(content)) < maxSize; {
		if len(content) == cap(content) {
			maxCapacity := maxSize
			if int64(len(content)) <= length && length < maxSize {
				maxCapacity = length + 1 // the last Read needs a byte to report EOF
			}
			if content, err = growBuffer(content, maxCapacity, reservation); err != nil {
				return content, err
			}
		}
		n, err := r.Read(content[len(content):cap(content)])
		switch content = content[:len(content)+n]; {
		case reservation.IsEvicted():
			return content, ErrMemoryBudgetExceeded
		case err == io.EOF:
			return content, nil
		case err != nil:
			return content, err
		case len(content) > progressTarget:
			progressTarget = len(content) + len(content)/minGrowthDivisor
			reservation.SetProgressTimeout(progressTimeout)
		}
	}
	return content, nil
}
