// Command replay writes a synthetic access log to standard output. Without flags, the
// output equals access.log in this directory.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"

	"github.com/weir/weir/internal/testutil/samplelog"
)

func main() {
	opts := samplelog.Sample
	flag.StringVar(&opts.Format, "format", opts.Format, fmt.Sprintf("one of %q", samplelog.ListFormats()))
	flag.IntVar(&opts.LineCount, "lines", opts.LineCount, "number of lines to write")
	flag.Float64Var(&opts.PerSecond, "per-second", opts.PerSecond, "mean requests per second")
	flag.Parse()
	if err := samplelog.Write(os.Stdout, opts); err != nil {
		log.Fatal(err)
	}
}
