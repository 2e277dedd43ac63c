package httpadapter

import (
	"io"
	"sync"

	"github.com/weir/weir/internal/engine"
)

// A timedBody restarts an adaptive limit's latency measurement at the end of a request body.
// Otherwise a slow upload would count as an overloaded handler.
type timedBody struct {
	io.ReadCloser

	mu        sync.Mutex
	admission *engine.Admission // nil after EOF, and once the handler has returned
}

func (b *timedBody) Read(p []byte) (int, error) {
	b.callAdmission((*engine.Admission).StopTiming)
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		b.callAdmission((*engine.Admission).StartTiming)
		b.detachAdmission()
	}
	return n, err
}

func (b *timedBody) callAdmission(method func(*engine.Admission)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.admission != nil {
		method(b.admission)
	}
}

// detachAdmission keeps a goroutine that outlives its handler from using the pooled admission.
func (b *timedBody) detachAdmission() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.admission = nil
}
