package statefile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"github.com/syndtr/goleveldb/leveldb/journal"
)

// The header has two parts, each followed by its CRC-32. Integers are little-endian.
//
//	 0  magic, and the format version in 4 bytes; every format must keep this part
//	20  header.logSize and header.closeDeadline, in 8 bytes each
const (
	magic         = "\x89WEIRSTATE\r\n"
	formatVersion = 1
	prefixSize    = len(magic) + 4 + crc32.Size
	headerSize    = 40
)

var errCorruptHeader = errors.New("the header is corrupt")

type header struct {
	// logSize is the size of the complete records after the header. It distinguishes a
	// truncated file from one whose last append was interrupted.
	logSize int64
	// closeDeadline is the Unix time in milliseconds by which the file's owner, which is
	// shutting down, will release it. It is otherwise 0.
	closeDeadline int64
}

func appendChecksum(b []byte) []byte {
	return binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b))
}

func encodePrefix(version uint32) []byte {
	return appendChecksum(binary.LittleEndian.AppendUint32([]byte(magic), version))
}

func (h header) encode() []byte {
	fields := binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, uint64(h.logSize)), uint64(h.closeDeadline))
	return append(encodePrefix(formatVersion), appendChecksum(fields)...)
}

// readHeader returns the header of file, or the zero header if file is empty. Any error
// other than errCorruptHeader means that the file must not be changed.
func readHeader(file *os.File) (h header, err error) {
	data := make([]byte, headerSize)
	size, err := file.ReadAt(data, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return h, err
	} else if size == 0 {
		return h, nil
	}
	version := binary.LittleEndian.Uint32(data[len(magic):])
	// The checksum identifies a state file whose magic is corrupt.
	hasValidChecksum := bytes.Equal(data[len(magic):prefixSize], encodePrefix(version)[len(magic):])
	magicSize := min(size, len(magic))
	switch {
	case hasValidChecksum && version > formatVersion:
		return h, fmt.Errorf("%s has format %d, from a newer version of Weir; this version reads format %d", file.Name(), version, formatVersion)
	case !hasValidChecksum && string(data[:magicSize]) != magic[:magicSize] && !hasRecord(file):
		return h, fmt.Errorf("%s is not a Weir state file", file.Name())
	}
	h = header{int64(binary.LittleEndian.Uint64(data[prefixSize:])), int64(binary.LittleEndian.Uint64(data[prefixSize+8:]))}
	if !bytes.Equal(data[:size], h.encode()) || h.logSize < 0 {
		return header{}, errCorruptHeader
	}
	return h, nil
}

// hasRecord reports whether the first MiB of file has a chunk with a valid checksum, which
// identifies a state file whose whole header is overwritten.
func hasRecord(file *os.File) bool {
	_, err := journal.NewReader(io.NewSectionReader(file, headerSize, 1<<20), nil, false, true).Next()
	return err == nil
}
