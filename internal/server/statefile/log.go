package statefile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/syndtr/goleveldb/leveldb/journal"
)

// The sizes of a block and of a chunk's header in LevelDB's log format.
const blockSize, chunkHeaderSize = 32 << 10, 7

// A recordKind is the first byte of a record.
type recordKind byte

const (
	// countersRecord contains the secret and one of memstore.Encoding.Batches.
	countersRecord recordKind = 1 + iota
	// tableRecord contains the secret and an encrypted storedRecord.
	tableRecord
	// writesRecord contains the SHA-256 of a store ID and a JSON array of distributed.SavedWrite.
	writesRecord
	// metersRecord contains the secret and a batch of memstore's meter encoding.
	metersRecord
	// readingsRecord is a writesRecord whose array is of webhook.Reading.
	readingsRecord
)

var errMalformedRecord = errors.New("a record is malformed")

// A recordLog is a locked state file. It is not safe for concurrent use.
type recordLog struct {
	header
	path string
	file *os.File
	// output is file, except in tests of write errors.
	output io.WriterAt
}

// loadLog locks the file at path, which it creates if necessary, and passes its records to
// visit in order. visit must not retain a record, and returns an error for a malformed
// one. A corrupt file is renamed; the returned log is then empty, and wasCorrupt is set.
func loadLog(path string, log *slog.Logger, visit func(record []byte) error) (l *recordLog, wasCorrupt bool, err error) {
	file, err := lockFile(path, log)
	if err != nil {
		return nil, false, err
	}
	l = &recordLog{path: file.Name(), file: file, output: file}
	corruptionErr, err := l.readRecords(visit)
	if err == nil && corruptionErr == nil {
		_ = file.Chmod(0o600) // fails if another user owns the file; its mode is then kept
		if l.closeDeadline != 0 {
			l.closeDeadline = 0
			_ = l.appendRecords(nil) // after an error, the next append writes the header
		}
		return l, false, nil
	}
	defer file.Close()
	if err != nil {
		return nil, false, err
	}
	corruptPath := l.path + ".damaged-" + time.Now().UTC().Format("20060102T150405.000000")
	if err := os.Rename(l.path, corruptPath); err != nil {
		return nil, false, fmt.Errorf("%s is corrupt, and cannot be renamed: %w", path, err)
	}
	log.Error("the state file is corrupt; it was renamed, and its readable records are kept", "file", path, "moved_to", corruptPath, "damage", corruptionErr.Error())
	if l.file, err = lockFile(path, log); err != nil {
		return nil, false, err
	}
	l.header, l.output = header{}, l.file
	return l, true, nil
}

// corruptionRecorder keeps the first corruption error that a journal.Reader reports.
type corruptionRecorder struct{ first error }

func (d *corruptionRecorder) Drop(err error) {
	if d.first == nil {
		d.first = err
	}
}

// readRecords sets l.header, and passes each readable record to visit.
func (l *recordLog) readRecords(visit func(record []byte) error) (corruptionErr, err error) {
	info, err := l.file.Stat()
	if err != nil {
		return nil, err
	}
	var recorder corruptionRecorder
	availableSize := max(info.Size()-headerSize, 0)
	switch l.header, err = readHeader(l.file); {
	case errors.Is(err, errCorruptHeader):
		recorder.Drop(err)
		l.logSize = availableSize
	case err != nil:
		return nil, err
	case l.logSize > availableSize:
		recorder.Drop(fmt.Errorf("the file is truncated by %d bytes", l.logSize-availableSize))
	}
	reader := journal.NewReader(io.NewSectionReader(l.file, headerSize, l.logSize), &recorder, false, true)
	for record := new(bytes.Buffer); ; record.Reset() {
		chunks, err := reader.Next()
		if errors.Is(err, io.EOF) {
			return recorder.first, nil
		} else if err != nil {
			return nil, err
		}
		if _, err = record.ReadFrom(chunks); err == nil && record.Len() > 0 {
			err = visit(record.Bytes())
		}
		if err != nil {
			recorder.Drop(err)
		}
	}
}

// appendRecords writes records and then the header, which commits them. After an error
// the log is unchanged, and the call can be repeated.
func (l *recordLog) appendRecords(records [][]byte) error {
	// A journal.Writer starts at a block boundary, so a padding record, which is then
	// discarded, moves it to the log's offset in its last block.
	offset := int(l.logSize % blockSize)
	size := offset
	for _, record := range records {
		size += len(record) + 2*chunkHeaderSize
	}
	if offset > 0 {
		records = append([][]byte{make([]byte, max(offset-chunkHeaderSize, 0))}, records...)
	}
	buffer := bytes.NewBuffer(make([]byte, 0, size))
	writer := journal.NewWriter(buffer)
	for _, record := range records {
		chunks, _ := writer.Next() // writing to a buffer cannot fail
		_, _ = chunks.Write(record)
	}
	_ = writer.Close()
	data := buffer.Bytes()[offset:]

	if l.logSize == 0 { // a file with records must never lack a header
		if _, err := l.output.WriteAt(l.encode(), 0); err != nil {
			return err
		}
	}
	next := header{l.logSize + int64(len(data)), l.closeDeadline}
	if _, err := l.output.WriteAt(data, headerSize+l.logSize); err != nil {
		return err
	}
	if _, err := l.output.WriteAt(next.encode(), 0); err != nil {
		return err
	}
	l.header = next
	return nil
}

func (l *recordLog) getTemporaryPath() string { return l.path + ".weir-tmp" }

// createReplacement returns an empty log in a temporary file, for replaceWith.
func (l *recordLog) createReplacement() (*recordLog, error) {
	path := l.getTemporaryPath()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	_ = os.Remove(path) // a crash may have left a temporary file
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	next := &recordLog{path: path, file: file, output: file}
	if err := tryLock(file); err != nil {
		return nil, errors.Join(err, next.removeFile())
	}
	return next, nil
}

// replaceWith renames next's file, which must be synced, to l.path, and makes l append to
// that file. It returns the previous file, which the caller must close.
func (l *recordLog) replaceWith(next *recordLog) (previous *os.File, err error) {
	if _, err := os.Stat(l.path); !errors.Is(err, fs.ErrNotExist) && !isAtPath(l.file, l.path) {
		return nil, fmt.Errorf("%s has been replaced by another file", l.path)
	}
	next.closeDeadline = l.closeDeadline
	if err := next.appendRecords(nil); err != nil {
		return nil, err
	}
	if err := os.Rename(next.path, l.path); err != nil {
		return nil, err
	}
	previous, l.header, l.file, l.output = l.file, next.header, next.file, next.output
	return previous, nil
}

// removeFile deletes and closes the log's file.
func (l *recordLog) removeFile() error { return errors.Join(os.Remove(l.path), l.file.Close()) }

// syncDirectory makes the creation, renaming or removal of the log's file survive a power
// failure, on the file systems that support it.
func (l *recordLog) syncDirectory() {
	if directory, err := os.Open(filepath.Dir(l.path)); err == nil {
		_ = directory.Sync()
		_ = directory.Close()
	}
}
