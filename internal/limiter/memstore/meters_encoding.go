package memstore

import (
	"encoding/binary"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// This file encodes the meters of a store from NewTracked. A batch is a sequence of
// meters, of which a later one replaces an earlier one of the same limit, period and key.
// The encoding is part of the state file's format:
//
//	varints  Start, End-Start, NextEnd-End, Quota, the usage, and the lengths of the two strings
//	strings  the limit's name and the checks' Key

func (e *Encoding) appendMeter(m *meter) {
	b := getOpenBatch(&e.MeterBatches)
	for _, value := range [...]int64{m.Start, m.End - m.Start, m.NextEnd - m.End, m.Quota, m.used, int64(len(m.Limit)), int64(len(m.key))} {
		*b = binary.AppendVarint(*b, value)
	}
	*b = append(append(*b, m.Limit...), m.key...)
	e.CounterCount++
}

func (s *meterShard) encodeChanges(e *Encoding) {
	s.Lock()
	defer s.Unlock()
	for _, m := range s.changed {
		e.appendMeter(m)
		m.isChanged = false
	}
	s.changed = nil
}

func (s *meterShard) encodeSnapshot(e *Encoding) {
	s.Lock()
	defer s.Unlock()
	for _, index := range s.indexes {
		for _, m := range index.meters {
			e.appendMeter(m)
		}
	}
}

// AddMeterBatch is AddBatch for an element of [Encoding.MeterBatches]. It restores every
// unexpired meter, even beyond Options.MaxKeys.
func (r *Restorer) AddMeterBatch(batch []byte) (meterCount int, err error) {
	t, now := r.store.meters, r.store.clock.Now()
	var c store.Check
	for ; len(batch) > 0; meterCount++ {
		var fields [7]int64
		if batch, err = readVarints(batch, fields[:]); err != nil {
			return meterCount, err
		}
		limitLength, keyLength := fields[5], fields[6]
		if limitLength < 0 || keyLength < store.MeterKeyLength || keyLength > int64(len(batch))-limitLength {
			return meterCount, errMalformedBatch
		}
		end := fields[0] + fields[1]
		decoded := store.Meter{Limit: string(batch[:limitLength]), Start: fields[0], End: end, NextEnd: end + fields[2], Quota: fields[3]}
		c.Key, batch = string(batch[limitLength:][:keyLength]), batch[limitLength+keyLength:]
		if metering.GetExpiry(end) <= now {
			continue
		}
		if c.Rule == nil || *c.Rule.Meter != decoded {
			c.Rule = metering.NewRule(decoded)
		}
		s := t.getShard(c.CounterKey())
		stored := s.findMeter(&c)
		if stored == nil {
			stored = s.addMeter(&c)
			t.count.Add(1)
		}
		stored.Meter, stored.used = *c.Rule.Meter, fields[4]
	}
	return meterCount, nil
}
