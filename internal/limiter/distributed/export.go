package distributed

import (
	"crypto/sha256"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// A SavedWrite is a buffered operation, serialized so that it can persist across restarts.
// Its JSON encoding is a stored format.
type SavedWrite struct {
	RuleID [2]uint64 `json:"rule"`
	// KeyDigest is the SHA-256 of the key.
	KeyDigest []byte `json:"key"`
	// Params is the rule's store.Params, as its fields in order.
	Params [7]int64 `json:"params"`
	IsBan  bool     `json:"ban,omitzero"`
	Clear  bool     `json:"clear,omitzero"`
	// Cost is usage as of At that ends at Expires or, if it is negative, a refund of the
	// charge made at At.
	Cost    int64 `json:"cost,omitzero"`
	At      int64 `json:"at,omitzero"`
	Expires int64 `json:"expires,omitzero"`
	// Meter and MeterKey, the check's Key, are set for a meter, which the store must index.
	Meter    *store.Meter `json:"meter,omitzero"`
	MeterKey []byte       `json:"meter_key,omitzero"`
	// Receipt, if set, is that of a call that has the write. The write is needed only if
	// that call was not applied.
	Receipt string `json:"receipt,omitzero"`
}

// newSavedWrite returns the write that applies the unconditional check c. A positive c.Cost
// is usage that ends at expires.
func newSavedWrite(c *store.Check, now, expires int64) SavedWrite {
	p := c.Rule.ParamsAt(now)
	write := SavedWrite{
		RuleID: c.Rule.ID, KeyDigest: getKeyDigest(c), IsBan: c.Rule.Replicated, Clear: c.Mode == store.Clear, Cost: c.Cost, At: c.ChargedAt,
		Params: [...]int64{int64(p.Kind), p.Capacity, p.Period, p.Rate, p.Resolution, p.WindowOffset, p.MaxDelay},
	}
	if c.Cost > 0 {
		write.At, write.Expires = now, expires
	}
	if c.Rule.Meter != nil {
		write.Meter, write.MeterKey = c.Rule.Meter, []byte(c.Key)
	}
	return write
}

func getKeyDigest(c *store.Check) []byte {
	if c.Rule.KeyIsDigest {
		return []byte(c.Key)
	}
	return new(sha256.Sum256([]byte(c.CounterKey())))[:]
}

// getImportedID returns the ID that c's counter has if only its key's digest is known.
func getImportedID(c *store.Check) store.CounterID {
	return (&store.Check{Rule: &store.Rule{ID: c.Rule.ID}, Key: string(getKeyDigest(c))}).CounterID()
}

// Export removes the unsent operations from the buffer and returns them, for a process
// that stops while the store is unavailable. It omits the operations in an incomplete call,
// and the local charges of such a call, which the store may have applied or may still apply.
// Of those, it returns the charges of meters, with the call's receipt.
func (l *Limiter) Export() (writes []SavedWrite) {
	defer l.lockRounds()() // the store may reject the operations that a round has in flight
	b, now := l.buffer, l.fallback.now()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.resolveCalls()
	for _, call := range b.calls {
		call.resolve = resolveAsUnknown
		for i := 0; i < len(call.meterCharges) && call.encodeReceipt != nil; i++ {
			c := &call.meterCharges[i]
			write := newSavedWrite(c, now, metering.GetExpiry(c.Rule.Meter.End))
			write.Receipt = call.encodeReceipt()
			writes = append(writes, write)
		}
	}
	b.resolveCalls()
	for _, counter := range b.queue {
		for op := counter.head; op != nil; op = op.next {
			if c := op.toCheck(counter.rule, counter.key, now, b.getWriteTime(op.localID)); !op.sent && (c.Cost != 0 || c.Mode == store.Clear) {
				writes = append(writes, newSavedWrite(&c, now, op.usage.Expires))
			}
		}
		b.discardUsage(&store.Check{Rule: counter.rule, Key: counter.key})
	}
	return writes
}

// Import buffers the writes that Export returned in an earlier process.
func (l *Limiter) Import(writes []SavedWrite) {
	defer l.startFlushLoop()
	b, now := l.buffer, l.fallback.now()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasImports = b.hasImports || len(writes) > 0
	// A counter must have one queue, or a round could send it twice in one call.
	countersByDigest := make(map[store.CounterID]*pendingCounter)
	for _, counter := range b.queue {
		countersByDigest[getImportedID(&store.Check{Rule: counter.rule, Key: counter.key})] = counter
	}
	resumedCalls := make(map[string]*store.IncompleteError) // by receipt
	for _, w := range writes {
		p := w.Params
		c := store.Check{Key: string(w.KeyDigest), Cost: w.Cost, Mode: store.Force, ChargedAt: w.At, Now: w.At, Rule: &store.Rule{
			ID: w.RuleID, KeyIsDigest: true, Replicated: w.IsBan,
			Params: store.Params{Kind: store.Kind(p[0]), Capacity: p[1], Period: p[2], Rate: p[3], Resolution: p[4], WindowOffset: p[5], MaxDelay: p[6]},
		}}
		if counter := countersByDigest[(&store.Check{Rule: c.Rule, Key: c.Key}).CounterID()]; counter != nil {
			c.Rule, c.Key = counter.rule, counter.key
		} else if w.Meter != nil && len(w.MeterKey) >= store.MeterKeyLength {
			c.Rule, c.Key = metering.NewRule(*w.Meter), string(w.MeterKey)
		}
		if w.Clear {
			c.Mode = store.Clear
		}
		switch resumer, canResume := l.backend.(store.CallResumer); {
		case len(w.KeyDigest) != sha256.Size || w.Cost > 0 && w.Expires <= now:
		case w.Receipt == "":
			b.addAdjustment(&c)
		case canResume:
			if resumedCalls[w.Receipt] == nil {
				resumedCalls[w.Receipt] = resumer.ResumeCall(w.Receipt)
			}
			checks := []store.Check{c}
			b.addIncompleteCall(checks, checks, resumedCalls[w.Receipt], func(outcome store.Outcome, _ []store.Check) {
				if outcome == store.OutcomeNotApplied {
					b.addAdjustment(&c)
				}
			})
		}
	}
}
