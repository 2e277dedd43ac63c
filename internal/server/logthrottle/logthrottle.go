// Package logthrottle bounds the cost of logging. [Handler] rate-limits records by
// message, and [Queue] keeps a slow log consumer from blocking writers. Both use
// bounded memory, and drop output instead of waiting.
package logthrottle

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// Each message is written at most maxRecordsPerMessage times per window. A window
	// starts with its first record.
	maxRecordsPerMessage = 10
	windowDuration       = 10 * time.Second
	// maxDistinctMessages bounds memory and output when messages contain variable text.
	// Further messages in the window share the quota of overflowMessage.
	maxDistinctMessages = 100
	overflowMessage     = "(others)"
)

// A Handler forwards the first 10 records of each message in a 10-second window. At the
// end of the window it logs the number dropped.
type Handler struct {
	next slog.Handler
	*messageCounter
}

// A messageCounter is shared by a Handler and the handlers derived from it.
type messageCounter struct {
	log *slog.Logger

	mu             sync.Mutex
	countByMessage map[string]int // nil between windows
	timer          *time.Timer
}

// New returns a handler that writes to next.
func New(next slog.Handler) *Handler {
	return &Handler{next, &messageCounter{log: slog.New(next)}}
}

// Enabled implements [slog.Handler].
func (h *Handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.next.Enabled(ctx, level)
}

// Handle implements [slog.Handler].
func (h *Handler) Handle(ctx context.Context, r slog.Record) error {
	if h.incrementCount(r.Message) > maxRecordsPerMessage {
		return nil
	}
	return h.next.Handle(ctx, r)
}

// WithAttrs implements [slog.Handler].
func (h *Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return &Handler{h.next.WithAttrs(attrs), h.messageCounter}
}

// WithGroup implements [slog.Handler].
func (h *Handler) WithGroup(name string) slog.Handler {
	return &Handler{h.next.WithGroup(name), h.messageCounter}
}

func (c *messageCounter) incrementCount(message string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.countByMessage == nil {
		c.countByMessage, c.timer = make(map[string]int), time.AfterFunc(windowDuration, c.Flush)
	}
	if c.countByMessage[message] == 0 && len(c.countByMessage) >= maxDistinctMessages {
		message = overflowMessage
	}
	c.countByMessage[message]++
	return c.countByMessage[message]
}

// Flush ends the current window, and logs the number of dropped records per message.
func (c *messageCounter) Flush() {
	c.mu.Lock()
	countByMessage := c.countByMessage
	if countByMessage != nil {
		c.countByMessage = nil
		c.timer.Stop()
	}
	c.mu.Unlock()
	for _, message := range slices.Sorted(maps.Keys(countByMessage)) {
		if droppedCount := countByMessage[message] - maxRecordsPerMessage; droppedCount > 0 {
			c.log.Warn("dropped repeats of a log message", "message", message, "dropped", droppedCount)
		}
	}
}
