package logthrottle

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestRepeatedMessageIsThrottledIndependently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		log := slog.New(New(slog.NewTextHandler(&out, nil)))
		for round := 1; round <= 2; round++ {
			for i := range 1000 {
				log.With("i", i).WithGroup("g").Warn("repeated")
			}
			log.Error("rare")
			synctest.Sleep(windowDuration)
			for text, expected := range map[string]int{"msg=repeated": maxRecordsPerMessage, "msg=rare": 1, "message=repeated dropped=990\n": 1, "dropped=": 1} {
				if actual := strings.Count(out.String(), text); actual != expected*round {
					t.Errorf("round %d: %q is logged %d times, expected %d", round, text, actual, expected*round)
				}
			}
		}
	})
}

func TestDistinctMessagesAreBounded(t *testing.T) {
	var out strings.Builder
	h := New(slog.NewTextHandler(&out, nil))
	for i := range 1000 {
		slog.New(h).Warn(fmt.Sprint("error from port ", i))
	}
	h.Flush()
	if actual := strings.Count(out.String(), "\n"); actual != maxDistinctMessages+maxRecordsPerMessage+1 || !strings.Contains(out.String(), "dropped=890\n") {
		t.Errorf("logged %d lines, expected %d with dropped=890:\n%s", actual, maxDistinctMessages+maxRecordsPerMessage+1, &out)
	}
}

func TestQueueDoesNotBlockOnStalledReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, w := io.Pipe()
		q := NewQueue(w)
		var queued strings.Builder
		for i := 0; ; i++ {
			line := fmt.Sprintf("%1023d\n", i)
			if _, err := io.WriteString(q, line); err != nil {
				break
			}
			if queued.WriteString(line); queued.Len() > 2*maxQueuedBytes {
				t.Fatal("expected Write to fail before 2*maxQueuedBytes were queued")
			}
		}
		q.Flush(time.Second) // times out, because the pipe has no reader yet

		go func() {
			q.Flush(time.Second)
			w.Close()
		}()
		if actual, _ := io.ReadAll(r); string(actual) != queued.String() || len(actual) < maxQueuedBytes {
			t.Errorf("read %d bytes, expected the %d queued", len(actual), queued.Len())
		}
		fmt.Fprintln(q, "lost")
		q.Flush(time.Second)
		if _, err := fmt.Fprintln(q, "next"); !errors.Is(err, io.ErrClosedPipe) {
			t.Errorf("Write after a failed write returned %v, expected io.ErrClosedPipe", err)
		}
	})
}

// A stubWriter blocks each Write until it receives the error to return.
type stubWriter chan error

func (s stubWriter) Write(p []byte) (int, error) { return len(p), <-s }

func TestQueueReportsWriteErrorAfterLaterSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := make(stubWriter)
		defer close(results)
		q := NewQueue(results)
		for _, line := range []string{"lost", "written"} {
			fmt.Fprintln(q, line)
			synctest.Wait()
		}
		results <- io.ErrShortWrite
		results <- nil
		q.Flush(time.Second)
		if _, err := fmt.Fprintln(q, "next"); !errors.Is(err, io.ErrShortWrite) {
			t.Errorf("Write returned %v, expected io.ErrShortWrite", err)
		}
	})
}
