package main

import (
	"testing"

	"github.com/weir/weir/internal/testutil"
)

func TestEscapeCell(t *testing.T) {
	for _, text := range []string{"", "acme", "a-b=c", "ada@example.com", "12345", "203.0.113.7", "123e4567-e89b-12d3-a456-426614174000", "O'Neil"} {
		testutil.AssertEqual(t, "cell", escapeCell(text), text)
	}
	for _, text := range []string{"=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "\tx", "'x", "007", "1e5", "1.50", "1234567890123456", "3-4", "12:30"} {
		testutil.AssertEqual(t, "cell", escapeCell(text), "'"+text)
	}
	testutil.AssertEqual(t, "cell with a separator", escapeCell("a;=1"), "a;'=1")
	testutil.AssertEqual(t, "cell with control characters", escapeCell("\r=1\x1b"), "\ufffd=1\ufffd")
}
