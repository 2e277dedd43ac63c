// Package testutil holds the helpers that the tests of several packages share. Its
// subpackages start real servers. Only tests and benchmarks import them.
package testutil

import (
	"bytes"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"time"
)

// WaitTimeout bounds every wait in a test. It is long because only a failing test
// reaches it, and a passing test may compete with a compiler for CPU time.
const WaitTimeout = time.Minute

// DiscardLogger discards all log records.
var DiscardLogger = slog.New(slog.DiscardHandler)

// Must returns value, or panics if err is not nil.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var errConditionFalse = errors.New("the condition is false")

// WaitUntil polls condition until it is true, and fails the test after WaitTimeout.
func WaitUntil(tb testing.TB, description string, condition func() bool) {
	tb.Helper()
	WaitUntilSuccess(tb, description, func() error {
		if !condition() {
			return errConditionFalse
		}
		return nil
	})
}

// WaitUntilSuccess polls attempt until it returns nil, and fails the test with its
// last error after WaitTimeout.
func WaitUntilSuccess(tb testing.TB, description string, attempt func() error) {
	tb.Helper()
	if err := PollUntilSuccess(attempt); err != nil {
		tb.Fatalf("waited %v for %s: %v", WaitTimeout, description, err)
	}
}

// PollUntilSuccess calls attempt until it returns nil or WaitTimeout has passed, and returns
// its last error.
func PollUntilSuccess(attempt func() error) error {
	deadline := time.Now().Add(WaitTimeout)
	for delay := time.Millisecond; ; delay = min(2*delay, 25*time.Millisecond) {
		err := attempt()
		if err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(delay)
	}
}

// A SyncBuffer is a buffer that is safe for concurrent use, such as for a log.
type SyncBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *SyncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *SyncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}
