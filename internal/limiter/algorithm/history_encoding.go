package algorithm

import (
	"encoding/binary"
	"errors"
)

// A History is encoded as a byte of flags, and then for each entry the signed varint
// differences of its time and total from the previous entry's, or from 0. This encoding is
// part of the state file's format.
const (
	estimateFlag = 1 << iota
	// suffixFlag means that the first entry is a Checkpoint, and that the remaining entries
	// replace those after the checkpoint.
	suffixFlag
)

var (
	// ErrMissingCheckpoint is returned by UnmarshalBinary if the history lacks the
	// checkpoint of an encoded suffix.
	ErrMissingCheckpoint = errors.New("the history does not contain the checkpoint of the encoded suffix")
	errMalformedHistory  = errors.New("the encoded history is malformed")
)

// A Checkpoint identifies a prefix of a sliding log's entries by its last entry. A
// refund lowers the total of every later entry, so the prefix is unchanged while the
// history contains that entry. The zero Checkpoint is in no history.
type Checkpoint struct{ last entry }

// Checkpoint returns the prefix that further charges leave unchanged. It reports false if
// the prefix has fewer than minEntries entries, which must be positive.
func (h *History) Checkpoint(minEntries int) (Checkpoint, bool) {
	i := len(h.entries) - 2 // a charge may add to the newest entry
	if i-h.base < minEntries {
		return Checkpoint{}, false
	}
	return Checkpoint{h.entries[i]}, true
}

// findCheckpoint returns the index of the checkpoint's last entry, or -1.
func (h *History) findCheckpoint(checkpoint Checkpoint) int {
	if len(h.entries) == 0 || checkpoint == (Checkpoint{}) {
		return -1
	}
	if i := h.findFirstAfter(checkpoint.last.at) - 1; h.entries[i] == checkpoint.last {
		return i
	}
	return -1
}

// AppendBinary implements [encoding.BinaryAppender]. It never fails.
func (h *History) AppendBinary(b []byte) ([]byte, error) {
	return h.AppendSince(b, Checkpoint{}), nil
}

// AppendSince appends the encoding of the entries after checkpoint or, if h no longer
// contains it, of all entries.
func (h *History) AppendSince(b []byte, checkpoint Checkpoint) []byte {
	start, flags := h.base, byte(0)
	if i := h.findCheckpoint(checkpoint); i >= 0 {
		start, flags = i, suffixFlag
	}
	if h.isEstimate {
		flags |= estimateFlag
	}
	b = append(b, flags)
	var previous entry
	for _, e := range h.entries[start:] {
		b = binary.AppendVarint(binary.AppendVarint(b, e.at-previous.at), e.total-previous.total)
		previous = e
	}
	return b
}

// UnmarshalBinary implements [encoding.BinaryUnmarshaler]. For data from AppendSince, h
// must hold the entries up to the checkpoint. After an error h is unchanged.
func (h *History) UnmarshalBinary(data []byte) error {
	if len(data) == 0 {
		return errMalformedHistory
	}
	flags, entries := data[0], make([]entry, 0, 16)
	var e entry
	for data = data[1:]; len(data) > 0; entries = append(entries, e) {
		for _, field := range [...]*int64{&e.at, &e.total} {
			difference, size := binary.Varint(data)
			if size <= 0 {
				return errMalformedHistory
			}
			*field, data = *field+difference, data[size:]
		}
	}
	if flags&suffixFlag == 0 {
		h.entries, h.base, h.isEstimate = append(h.entries[:0], entries...), 0, flags&estimateFlag != 0
		return nil
	}
	if len(entries) == 0 {
		return errMalformedHistory
	}
	i := h.findCheckpoint(Checkpoint{entries[0]})
	if i < 0 {
		return ErrMissingCheckpoint
	}
	h.entries = append(h.entries[:i], entries...)
	return nil
}
