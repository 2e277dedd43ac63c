package statefile

import (
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// BenchmarkOpen restores a file of 1.9 million counters at its maximum size between compactions.
func BenchmarkOpen(b *testing.B) {
	b.Run("window", func(b *testing.B) { measureOpen(b, windowRule) })
	b.Run("log", func(b *testing.B) { measureOpen(b, logRule) })
}

func measureOpen(b *testing.B, rule *store.Rule) {
	path, options := filepath.Join(b.TempDir(), "state"), Options{Log: slog.New(slog.DiscardHandler)}
	openFile := func() *File {
		f := testutil.Must(Open(path, options))
		f.stopLoops()
		return f
	}
	f := openFile()
	for _, keyCount := range []int{1_900_000, 950_000} {
		chargeKeys(f, rule, keyCount)
		if err := f.flushChanges(false); err != nil {
			b.Fatal(err)
		}
	}
	for b.Loop() {
		_ = f.log.file.Close()
		f = openFile()
	}
	b.ReportMetric(float64(f.log.logSize)/float64(f.counters.Len()), "file-bytes/counter")
	_ = f.log.file.Close()
}
