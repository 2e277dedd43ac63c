package accesslog

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weir/weir/internal/zerocopy"
)

const (
	// chunkSize is the number of bytes parsed as one batch. Longer lines are truncated.
	chunkSize = 256 << 10
	// maxPendingChunks is the maximum number of chunks of one file parsed concurrently.
	maxPendingChunks = 4
)

var chunkPool = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// A fileReader performs one pass over a file, and parses its chunks concurrently.
type fileReader struct {
	logFile
	log      *Log
	stats    Stats
	finished bool // readBatch has returned the last batch

	closer         io.Closer
	textReader     io.Reader
	partialLine    []byte // incomplete last line of the previous chunk
	discardingLine bool   // the next chunk starts with the remainder of a truncated line
	atEOF          bool
	pendingBatches []chan *batch
	newlineCount   int64

	// watermark is the lower bound on the timestamps of all unread lines, and
	// lastTime is the timestamp of the previous record, both in Unix microseconds.
	watermark, lastTime int64
}

func (l *Log) newFileReader(f logFile) *fileReader {
	return &fileReader{logFile: f, log: l, watermark: math.MinInt64}
}

func (f *fileReader) openStream() error {
	file, err := f.open()
	if err != nil {
		return err
	}
	bufferedReader := bufio.NewReaderSize(countingReader{file, &f.log.bytesRead}, 64<<10)
	f.closer, f.textReader = file, bufferedReader
	if magic, _ := bufferedReader.Peek(2); string(magic) == "\x1f\x8b" {
		if f.textReader, err = gzip.NewReader(bufferedReader); err != nil {
			return err
		}
	}
	f.textReader = transform.NewReader(f.textReader, unicode.BOMOverride(transform.Nop))
	return nil
}

func (f *fileReader) close() {
	if f.closer != nil {
		f.closer.Close()
	}
	f.closer, f.textReader, f.partialLine = nil, nil, nil
}

// readBatch returns the next batch in file order. The reader is closed after an
// error or the last batch.
func (f *fileReader) readBatch() (*batch, error) {
	if err := f.prefetchChunks(); err != nil {
		f.close()
		if errors.Is(err, io.ErrUnexpectedEOF) {
			err = errors.New("the gzip stream is truncated; to replay the intact part, pipe it through gzip -dc")
		}
		return nil, fmt.Errorf("%s: %w", f.name, err)
	}
	b := <-f.pendingBatches[0]
	f.pendingBatches = f.pendingBatches[1:]
	for i := range b.stats.Problems {
		b.stats.Problems[i].File = f.name
		b.stats.Problems[i].Line += f.newlineCount
	}
	f.newlineCount += b.newlineCount
	f.stats.merge(b.stats)
	f.clampLateRecords(b.records)

	if f.finished = f.atEOF && len(f.pendingBatches) == 0; f.finished && f.stats.SkippedCount > 0 && f.stats.SkippedCount == f.stats.LineCount {
		firstProblem := f.stats.Problems[0]
		return nil, fmt.Errorf("%s: no line is a valid access log entry; line %d: %s", f.name, firstProblem.Line, firstProblem.Reason)
	}
	return b, nil
}

// clampLateRecords advances the watermark and raises earlier timestamps to it. The
// watermark follows the minimum of two consecutive timestamps, so that a single
// erroneous future timestamp does not mark all later lines as late.
func (f *fileReader) clampLateRecords(records []record) {
	horizon := f.log.opts.Horizon.Microseconds()
	for i := range records {
		r := &records[i]
		f.watermark, f.lastTime = max(f.watermark, min(r.time, f.lastTime)-horizon), r.time
		if r.time < f.watermark {
			r.time = f.watermark
			f.stats.LateCount++
		}
	}
}

func (f *fileReader) prefetchChunks() error {
	maxPending := maxPendingChunks
	if f.closer == nil && !f.atEOF {
		if err := f.openStream(); err != nil {
			return err
		}
		maxPending = 1 // saves memory: with many files, most are not read again until much later
	}
	for len(f.pendingBatches) < maxPending && !f.atEOF {
		chunk := chunkPool.Get().(*[chunkSize]byte)
		lines, err := f.readLines(chunk[:])
		if err != nil {
			return err
		}
		result := make(chan *batch, 1)
		f.pendingBatches = append(f.pendingBatches, result)
		go func() {
			defer chunkPool.Put(chunk)
			result <- f.log.schema.parseChunk(zerocopy.String(lines))
		}()
	}
	return nil
}

// readLines fills chunk and returns the complete lines in it.
func (f *fileReader) readLines(chunk []byte) (lines []byte, err error) {
	n := copy(chunk, f.partialLine)
	for readCount := 0; n < len(chunk) && err == nil; n += readCount {
		readCount, err = f.textReader.Read(chunk[n:])
	}
	lines, f.partialLine = chunk[:n], f.partialLine[:0]
	if f.discardingLine {
		end := bytes.IndexByte(lines, '\n')
		if f.discardingLine = end < 0; f.discardingLine {
			end = len(lines)
		}
		lines = lines[end:]
	}
	if errors.Is(err, io.EOF) {
		f.atEOF = true
		f.close()
		return lines, nil
	}
	end := bytes.LastIndexByte(lines, '\n') + 1
	if end == 0 {
		end = bytes.LastIndexByte(lines, '\r') + 1
	}
	if end == 0 {
		f.discardingLine, end = true, len(lines)
	}
	f.partialLine = append(f.partialLine, lines[end:]...)
	return lines[:end], err
}

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}
