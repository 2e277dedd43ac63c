package redisstore

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// This file encodes the labels with which meter.lua indexes meters, and lists the indexes.

const (
	meterIndexSuffix = ":i"
	meterFieldSize   = 16
	meterRecordSize  = 4 * 8
	// quotaCodeOffset makes every quota positive. A meter's check has the negated sum as its
	// Rate, and its state has the sum as its fourth number, so that the script detects a
	// changed quota without reading the index.
	quotaCodeOffset = 1 - store.NoQuota
	// scanCount is the COUNT of an HSCAN, with which it and the MGET of its meters each block
	// Redis for less than a batch of decisions does.
	scanCount = 250
)

func writesMeter(c *store.Check) bool { return c.Rule.Meter.IsListed() && c.Mode != store.Peek }

// addMeterLabel adds the label of c's meter, whose counter is r.keys[keyIndex], unless the
// request has it.
func (r *request) addMeterLabel(c *store.Check, keyIndex int) {
	key, meter := &r.keys[keyIndex], c.Rule.Meter
	if key.hasLabel {
		return
	}
	key.hasLabel = true
	r.features |= meterFeature
	r.meterIndexes = append(r.meterIndexes, getMeterIndex(metering.GetIndexID(c.Rule), key.tag))
	field := keyHash(key.counter).getCounter(c.Rule).digest // the XOR removes the rule's ID
	r.meterLabels = appendNumbers(field.appendBytes(appendUint16s(r.meterLabels, keyIndex+1)), meter.Start, meter.End, meter.NextEnd)
	r.meterLabels = append(appendUint16s(r.meterLabels, len(c.MeterName())), c.MeterName()...)
}

func getMeterIndex(id metering.IndexID, tag uint8) counter {
	return counter{digest{id[0], id[1]}, tag}
}

func (c counter) appendMeterIndexKey(dst []byte, prefix string) []byte {
	return append(c.appendKey(dst, prefix), meterIndexSuffix...)
}

// A meterListing reads one page.
type meterListing struct {
	*Store
	query    *store.MeterQuery
	indexIDs []metering.IndexID
	page     store.MeterPage
}

// A meterCursor is the HSCAN cursor of one index.
type meterCursor struct {
	tag           uint8
	indexPosition uint // index in meterListing.indexIDs
	scanCursor    uint64
}

const meterCursorFormat = "%d.%d.%d"

// ListMeters implements [store.MeterLister]. Any store on the same Redis can continue from
// a page's cursor. It needs permission for HSCAN.
func (s *Store) ListMeters(ctx context.Context, query store.MeterQuery) (store.MeterPage, error) {
	l := &meterListing{Store: s, query: &query, indexIDs: metering.ListIndexIDs(&query)}
	read := l.scanIndexes
	if query.Key != "" {
		read = l.readKey
	}
	if err := read(ctx); err != nil {
		return store.MeterPage{}, err
	}
	return l.page, nil
}

func (l *meterListing) formatIndexKey(indexPosition int, tag uint8) string {
	return string(getMeterIndex(l.indexIDs[indexPosition], tag).appendMeterIndexKey(nil, l.opts.Prefix))
}

// readKey reads the meters of l.query.Key.
func (l *meterListing) readKey(ctx context.Context) error {
	hash := hashKey(l.query.Key)
	field := string(hash.digest.appendBytes(nil))
	replies, err := l.sendPipeline(ctx, hash.tag, len(l.indexIDs), func(b rueidis.Builder, i int) rueidis.Completed {
		return b.Hget().Key(l.formatIndexKey(i, hash.tag)).Field(field).Build()
	})
	if err != nil {
		return err
	}
	var entries []string
	for _, reply := range replies {
		if value, err := reply.ToString(); err == nil {
			entries = append(entries, field, value)
		}
	}
	return l.readMeters(ctx, hash.tag, entries)
}

// scanIndexes reads from l.query.Cursor until the page is full. HSCAN repeats a field only
// if the hash shrinks, and no field of an index is deleted.
func (l *meterListing) scanIndexes(ctx context.Context) error {
	var c meterCursor
	if l.query.Cursor != "" {
		if _, err := fmt.Sscanf(l.query.Cursor, meterCursorFormat, &c.tag, &c.indexPosition, &c.scanCursor); err != nil || c.tag >= tagCount {
			return store.ErrInvalidCursor
		}
	}
	for entryCount := 0; c.tag < tagCount; c = (meterCursor{tag: c.tag + 1}) {
		ttls, err := l.sendPipeline(ctx, c.tag, len(l.indexIDs), func(b rueidis.Builder, i int) rueidis.Completed {
			return b.Pttl().Key(l.formatIndexKey(i, c.tag)).Build()
		})
		if err != nil {
			return err
		}
		for c.indexPosition < uint(len(ttls)) {
			const absentTTL = -2
			if ttl, _ := ttls[c.indexPosition].AsInt64(); ttl == absentTTL {
				c.indexPosition, c.scanCursor = c.indexPosition+1, 0
				continue
			}
			if len(l.page.Readings) >= metering.PageSize || entryCount >= metering.MaxScanCount {
				l.page.NextCursor = fmt.Sprintf(meterCursorFormat, c.tag, c.indexPosition, c.scanCursor)
				return nil
			}
			scanned, err := l.scanIndex(ctx, c)
			if err != nil {
				return err
			}
			entryCount += len(scanned.Elements) / 2
			if c.scanCursor = scanned.Cursor; c.scanCursor == 0 {
				c.indexPosition++
			}
		}
	}
	return nil
}

// scanIndex adds the meters of one HSCAN to the page.
func (l *meterListing) scanIndex(ctx context.Context, c meterCursor) (scanned rueidis.ScanEntry, err error) {
	replies, err := l.sendPipeline(ctx, c.tag, 1, func(b rueidis.Builder, _ int) rueidis.Completed {
		return b.Hscan().Key(l.formatIndexKey(int(c.indexPosition), c.tag)).Cursor(c.scanCursor).Count(scanCount).Build()
	})
	if err == nil {
		scanned, err = replies[0].AsScanEntry()
	}
	if err != nil {
		return scanned, err
	}
	return scanned, l.readMeters(ctx, c.tag, scanned.Elements)
}

var errCorruptMeter = errors.New("a meter or its index holds a corrupt or foreign value; check that no other program uses the prefix")

// readMeters adds the selected meters of entries, which alternates fields and values of an
// index, to the page.
func (l *meterListing) readMeters(ctx context.Context, tag uint8, entries []string) error {
	var (
		readings []store.MeterReading
		keys     []string
		rule     *store.Rule
	)
	for entry := range slices.Chunk(entries, 2) {
		name, meters, ok := decodeIndexEntry(l.query.Limit, []byte(entry[1]))
		field := []byte(entry[0])
		if !ok || len(field) != meterFieldSize {
			return errCorruptMeter
		}
		hash := keyHash{digest{binary.BigEndian.Uint64(field), binary.BigEndian.Uint64(field[8:])}, tag}
		for _, meter := range meters {
			if !l.query.Selects(&meter) {
				continue
			}
			if rule == nil || *rule.Meter != meter {
				rule = metering.NewRule(meter)
			}
			readings = append(readings, store.MeterReading{Meter: meter, Name: name})
			keys = append(keys, string(hash.getCounter(rule).appendKey(nil, l.opts.Prefix)))
		}
	}
	values, err := l.getValues(ctx, tag, keys)
	now := l.clock.Now()
	for i, value := range values {
		switch state, _ := value.AsBytes(); {
		case value.IsNil(): // refunded in full, or expired
		case len(state) != stateSize:
			return errCorruptMeter
		case decodeNumber(state[8:]) > now:
			readings[i].Used = decodeNumber(state[16:])
			l.page.Readings = append(l.page.Readings, readings[i])
		}
	}
	return err
}

// decodeIndexEntry decodes a METER_NAME and the METER_RECORDs after it.
func decodeIndexEntry(limit string, value []byte) (name string, meters []store.Meter, ok bool) {
	if len(value) < 2 {
		return "", nil, false
	}
	nameEnd := 2 + int(binary.LittleEndian.Uint16(value))
	if nameEnd > len(value) || (len(value)-nameEnd)%meterRecordSize != 0 {
		return "", nil, false
	}
	for r := range slices.Chunk(value[nameEnd:], meterRecordSize) {
		meters = append(meters, store.Meter{Limit: limit, Start: decodeNumber(r), End: decodeNumber(r[8:]), NextEnd: decodeNumber(r[16:]), Quota: decodeNumber(r[24:])})
	}
	return string(value[2:nameEnd]), meters, true
}

// getValues returns the value of each of keys. It reads them singly if their slot is migrating.
func (l *meterListing) getValues(ctx context.Context, tag uint8, keys []string) (values []rueidis.RedisMessage, err error) {
	if len(keys) == 0 {
		return nil, nil
	}
	replies, err := l.sendPipeline(ctx, tag, 1, func(b rueidis.Builder, _ int) rueidis.Completed { return b.Mget().Key(keys...).Build() })
	if err != nil && isTryAgain(err) {
		replies, err = l.sendPipeline(ctx, tag, len(keys), func(b rueidis.Builder, i int) rueidis.Completed { return b.Mget().Key(keys[i]).Build() })
	}
	for _, reply := range replies {
		elements, _ := reply.ToArray()
		values = append(values, elements...)
	}
	if err == nil && len(values) != len(keys) {
		return nil, errMalformedReply
	}
	return values, err
}

// sendPipeline sends commandCount commands for keys of one hash tag, and returns their replies.
func (l *meterListing) sendPipeline(ctx context.Context, tag uint8, commandCount int, buildCommand func(rueidis.Builder, int) rueidis.Completed) ([]rueidis.RedisResult, error) {
	var replies []rueidis.RedisResult
	_, err := l.callRedis(ctx, tag, func(ctx context.Context, c rueidis.Client) rueidis.RedisResult {
		commands := make([]rueidis.Completed, commandCount)
		for i := range commands {
			commands[i] = buildCommand(c.B(), i)
		}
		replies = c.DoMulti(ctx, commands...)
		firstFailure := slices.IndexFunc(replies, func(r rueidis.RedisResult) bool { return r.Error() != nil && !rueidis.IsRedisNil(r.Error()) })
		return replies[max(firstFailure, 0)]
	})
	if err != nil && !rueidis.IsRedisNil(err) {
		return nil, err
	}
	return replies, nil
}
