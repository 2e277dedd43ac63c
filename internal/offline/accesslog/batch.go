package accesslog

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/weir/weir/internal/zerocopy"
)

// A batch holds the parsed requests of one chunk. The reordering window can hold
// millions of records, so they are compact and have no pointers for the GC to scan.
type batch struct {
	records []record
	// fieldData holds each record's fields from fieldMethod onward, each prefixed
	// with its length as a uvarint.
	fieldData []byte
	// fieldPresent reports, by field index, whether any record has a value.
	fieldPresent []bool
	stats        Stats
	newlineCount int64
	// sequence orders batches by file, then by line, to break timestamp ties.
	sequence int64
}

type record struct {
	time        int64
	address     [16]byte
	fieldOffset uint32 // index of the first field in batch.fieldData
	status      uint16
}

// parseChunk parses the complete lines in text. The batch does not alias text.
func (s *schema) parseChunk(text string) *batch {
	if strings.IndexByte(text, '\r') >= 0 {
		text = strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\r", "\n")
	}
	b := &batch{fieldPresent: make([]bool, len(s.fieldNames)), newlineCount: int64(strings.Count(text, "\n"))}
	b.records = make([]record, 0, min(int(b.newlineCount)+1, len(text)/32))
	b.fieldData = make([]byte, 0, cap(b.records)*32)
	p, lineNumber := s.newParser(), int64(0)
	for line := range strings.Lines(text) {
		lineNumber++
		// Concatenated files can have a byte-order mark at the start of any line.
		if line = strings.TrimSpace(strings.TrimPrefix(line, "\uFEFF")); line == "" {
			continue
		}
		b.stats.LineCount++
		if r, err := p.parseLine(line); err == nil {
			b.appendRecord(r, p.fields)
		} else if b.stats.SkippedCount++; len(b.stats.Problems) < maxProblems {
			b.stats.Problems = append(b.stats.Problems, Problem{Line: lineNumber, Reason: err.Error()})
		}
	}
	return b
}

func (b *batch) appendRecord(r record, fields []string) {
	r.fieldOffset = uint32(len(b.fieldData))
	b.records = append(b.records, r)
	b.fieldPresent[fieldStatus] = b.fieldPresent[fieldStatus] || r.status != 0
	for i := fieldMethod; i < len(fields); i++ {
		b.fieldData = binary.AppendUvarint(b.fieldData, uint64(len(fields[i])))
		if fields[i] != "" {
			b.fieldData, b.fieldPresent[i] = append(b.fieldData, fields[i]...), true
		}
	}
}

// popEntry removes the first record and decodes it into e. e.ExtraValues must have
// one element per extra field.
func (b *batch) popEntry(e *Entry) {
	r := &b.records[0]
	b.records = b.records[1:]
	e.Time, e.Address, e.Status = r.time, netip.AddrFrom16(r.address).Unmap(), int(r.status)
	data := b.fieldData[r.fieldOffset:]
	readField := func() string {
		length, start := binary.Uvarint(data)
		field := data[start : start+int(length)]
		data = data[start+len(field):]
		return zerocopy.String(field)
	}
	e.Method, e.Host, e.Path, e.Query, e.ForwardedFor = readField(), readField(), readField(), readField(), readField()
	for i := range e.ExtraValues {
		e.ExtraValues[i] = readField()
	}
}
