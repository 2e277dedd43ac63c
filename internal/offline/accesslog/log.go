// Package accesslog parses web server access logs and yields their requests in
// timestamp order. The format is detected per line. Only the lines within
// [Options.Horizon] are buffered, and no error includes the content of a line.
package accesslog

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"time"
)

// An Entry is one logged request. A field that the line lacks has its zero value.
type Entry struct {
	// Time is in microseconds since the Unix epoch.
	Time    int64
	Address netip.Addr
	Status  int

	Method, Host, Path, Query, ForwardedFor string
	// ExtraValues has one value for each of [Options.ExtraFields], in the same order.
	ExtraValues []string
}

// Options configure a [Log].
type Options struct {
	// ExtraFields lists the fields to read in addition to [StandardFields]:
	// "headers.NAME", with NAME in canonical form, or any name in Mapping.
	ExtraFields []string
	// Mapping maps a field name to its key in JSON lines. A dot in a key matches
	// both literally and as a separator of nested objects.
	Mapping map[string]string
	// Horizon is the reordering window: the maximum by which a timestamp may
	// precede those of earlier lines and still be sorted correctly.
	Horizon time.Duration
	// MultiPass must be set if the log is read more than once. Non-seekable input
	// is then copied to a temporary file.
	MultiPass bool
	// Stdin is read for the path "-".
	Stdin io.Reader
	// Progress, if not nil, is called after each batch of entries. totalBytes is 0
	// if the size of any file is unknown.
	Progress func(bytesRead, totalBytes int64)
}

// Stats counts the non-blank lines of a log by outcome.
type Stats struct {
	LineCount    int64 `json:"lines"`
	SkippedCount int64 `json:"skipped"`
	// LateCount counts the lines that were more than [Options.Horizon] out of order.
	// Their timestamps are raised to the start of the reordering window.
	LateCount int64 `json:"late"`
	// Problems describes the first maxProblems skipped lines.
	Problems []Problem `json:"skipped_lines,omitempty"`
}

const maxProblems = 5

// A Problem describes a line that cannot be parsed. It omits the content of the
// line, which may contain secrets.
type Problem struct {
	File   string `json:"file"`
	Line   int64  `json:"line"`
	Reason string `json:"reason"`
}

func (s *Stats) merge(other Stats) {
	s.LineCount, s.SkippedCount, s.LateCount = s.LineCount+other.LineCount, s.SkippedCount+other.SkippedCount, s.LateCount+other.LateCount
	s.Problems = append(s.Problems, other.Problems[:min(len(other.Problems), maxProblems-len(s.Problems))]...)
}

// A Log merges one or more plain or gzip-compressed files.
type Log struct {
	opts       Options
	schema     *schema
	files      []logFile
	tempFiles  []*os.File // copies of non-seekable input
	totalBytes int64
	bytesRead  atomic.Int64
}

type logFile struct {
	name string
	open func() (io.ReadCloser, error)
	info os.FileInfo // nil for standard input
}

// Open returns a Log that reads the files at paths. The caller must close it.
func Open(paths []string, opts Options) (*Log, error) {
	schema, err := newSchema(opts.ExtraFields, opts.Mapping)
	if err != nil {
		return nil, err
	}
	l, sizeKnown := &Log{opts: opts, schema: schema}, true
	for _, path := range paths {
		size, err := l.addFile(path)
		if err != nil {
			return nil, errors.Join(err, l.Close())
		}
		l.totalBytes, sizeKnown = l.totalBytes+size, sizeKnown && size >= 0
	}
	if !sizeKnown {
		l.totalBytes = 0
	}
	return l, nil
}

// addFile appends path to l.files and returns its size in bytes, or -1 if unknown.
func (l *Log) addFile(path string) (size int64, err error) {
	f, size := logFile{name: path, open: func() (io.ReadCloser, error) { return os.Open(path) }}, -1
	if path == "-" {
		f = logFile{name: "standard input", open: func() (io.ReadCloser, error) { return io.NopCloser(l.opts.Stdin), nil }}
	} else if f.info, err = os.Stat(path); err != nil {
		return 0, err
	} else if f.info.IsDir() {
		return 0, fmt.Errorf("%s is a directory; pass the paths of its log files", path)
	} else if f.info.Mode().IsRegular() {
		size = f.info.Size()
	}
	for _, other := range l.files {
		if other.name == f.name || os.SameFile(other.info, f.info) { // SameFile detects links, such as a symlink to the current log
			return 0, fmt.Errorf("duplicate log file: %s and %s are the same file", other.name, f.name)
		}
	}
	if size < 0 && l.opts.MultiPass {
		if size, err = l.copyToTempFile(&f); err != nil {
			return 0, fmt.Errorf("copying %s to a temporary file: %w", f.name, err)
		}
	}
	l.files = append(l.files, f)
	return size, nil
}

// copyToTempFile copies f to a temporary file, redirects f.open to the copy, and
// returns its size in bytes.
func (l *Log) copyToTempFile(f *logFile) (int64, error) {
	pipe, err := f.open()
	if err != nil {
		return 0, err
	}
	defer pipe.Close()
	tempFile, err := os.CreateTemp("", "weir-replay-")
	if err != nil {
		return 0, err
	}
	l.tempFiles = append(l.tempFiles, tempFile)
	_ = os.Remove(tempFile.Name()) // unlink now if the OS permits, so that a crash leaks no file
	size, err := io.Copy(tempFile, pipe)
	f.open = func() (io.ReadCloser, error) { return io.NopCloser(io.NewSectionReader(tempFile, 0, size)), nil }
	return size, err
}

// Close closes and removes the temporary files.
func (l *Log) Close() (err error) {
	for _, tempFile := range l.tempFiles {
		err = errors.Join(err, tempFile.Close())
		_ = os.Remove(tempFile.Name())
	}
	return err
}

// FindMissingFields maps each of fields to the non-empty files in which no line has
// that field. A field is "host", "query", "status" or one of [Options.ExtraFields].
func (l *Log) FindMissingFields(fields []string) (filesByField map[string][]string, nonEmptyFileCount int, err error) {
	filesByField = make(map[string][]string)
	l.bytesRead.Store(0)
	for _, f := range l.files {
		missingFields, reader := slices.Clone(fields), l.newFileReader(f)
		for len(missingFields) > 0 && !reader.finished {
			b, err := reader.readBatch()
			if err != nil {
				return nil, 0, err
			}
			missingFields = slices.DeleteFunc(missingFields, func(name string) bool { return b.fieldPresent[l.schema.findFieldIndex(name)] })
			l.reportProgress()
		}
		if reader.close(); reader.stats.LineCount == 0 {
			continue
		}
		nonEmptyFileCount++
		for _, name := range missingFields {
			filesByField[name] = append(filesByField[name], f.name)
		}
	}
	return filesByField, nonEmptyFileCount, nil
}

// Read calls visit with successive slices of entries in timestamp order, while a
// goroutine reads ahead. Entries with equal timestamps are ordered by file, then by
// line. A slice remains valid until the following call of visit returns.
func (l *Log) Read(visit func([]Entry)) (stats Stats, err error) {
	l.bytesRead.Store(0)
	m := newMerger(l)
	go func() {
		defer close(m.output)
		stats, err = m.mergeFiles()
	}()
	for entries := range m.output {
		visit(entries)
		l.reportProgress()
	}
	if err == nil && stats.LineCount == 0 { // a single empty file is normal after log rotation
		err = errors.New("the log is empty")
	}
	return stats, err
}

func (l *Log) reportProgress() {
	if l.opts.Progress != nil {
		l.opts.Progress(l.bytesRead.Load(), l.totalBytes)
	}
}
