package bodycopy

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/weir/weir/internal/memorybudget"
)

const (
	// smallSize is part of every exchange's fixed cost in the memory budget.
	smallSize = 2 << 10
	// mediumSize is the buffer size for reads above smallSize.
	mediumSize = 32 << 10
	// A large buffer reduces the cost of copying a high-throughput body by 25%. At most
	// maxLargeBuffers are in use, since a slow receiver holds one for the whole transfer.
	largeSize       = 128 << 10
	maxLargeBuffers = 128
)

// A bufferPool holds buffers of one size.
type bufferPool struct {
	size int
	pool sync.Pool // holds *byte, because storing a slice would allocate its header
}

var (
	smallBuffers, mediumBuffers, largeBuffers = &bufferPool{size: smallSize}, &bufferPool{size: mediumSize}, &bufferPool{size: largeSize}

	largeBuffersInUse atomic.Int32
)

func (p *bufferPool) getBuffer() []byte {
	if data, ok := p.pool.Get().(*byte); ok {
		return unsafe.Slice(data, p.size)
	}
	return make([]byte, p.size)
}

// An adaptiveBuffer is the buffer of one copy.
type adaptiveBuffer struct {
	account *memorybudget.Account
	pool    *bufferPool // the pool that owns buf, or nil
	buf     []byte
}

// selectSize returns a buffer for a read of about expectedSize bytes, or a smaller buffer if
// the memory budget denies the reservation.
func (a *adaptiveBuffer) selectSize(expectedSize int64) []byte {
	pool := smallBuffers
	switch {
	case expectedSize >= mediumSize/4 && (a.pool == largeBuffers || largeBuffersInUse.Load() < maxLargeBuffers):
		pool = largeBuffers
	case expectedSize > smallSize:
		pool = mediumBuffers
	}
	if pool == a.pool {
		return a.buf
	}
	a.release()
	if pool == largeBuffers && (largeBuffersInUse.Add(1) > maxLargeBuffers || !a.account.ReserveOptional(largeSize)) {
		largeBuffersInUse.Add(-1)
		pool = mediumBuffers
	}
	if pool == mediumBuffers && !a.account.ReserveOptional(mediumSize) {
		pool = smallBuffers
	}
	a.pool, a.buf = pool, pool.getBuffer()
	return a.buf
}

func (a *adaptiveBuffer) release() {
	if a.pool == nil {
		return
	}
	if a.pool != smallBuffers {
		a.account.Release(int64(a.pool.size))
	}
	if a.pool == largeBuffers {
		largeBuffersInUse.Add(-1)
	}
	a.pool.pool.Put(&a.buf[0])
	a.pool, a.buf = nil, nil
}
