package replay

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/weir/weir/internal/testutil/samplelog"
)

// BenchmarkReplay measures the time per log line.
func BenchmarkReplay(b *testing.B) {
	p := parsePolicy(b, "limits: {per-client: {rate: 15/min}}")
	for _, format := range samplelog.ListFormats() {
		b.Run(format, func(b *testing.B) {
			path := filepath.Join(b.TempDir(), "access.log")
			f, err := os.Create(path)
			if err != nil {
				b.Fatal(err)
			}
			defer f.Close()
			if err := samplelog.Write(f, samplelog.Options{Format: format, LineCount: b.N, PerSecond: 200}); err != nil {
				b.Fatal(err)
			}
			b.ReportAllocs()
			b.ResetTimer()
			if report, err := Run([]string{path}, Options{Policy: p, Log: logOptions}); err != nil || report.RequestCount != int64(b.N) {
				b.Fatal(report, err)
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "lines/s")
		})
	}
}
