package redisstore

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/rueidis"

	"github.com/weir/weir"
	"github.com/weir/weir/store"
)

var probeRule, _ = weir.SlidingWindowLog(1, time.Second).Named("probe").Compile()

// newProbe returns a batch that writes a key and deletes it. Only a write detects a
// replica. A full Redis passes, since it still serves existing counters.
func newProbe(tag uint8) *batch {
	b, key := newBatch(2, 0), []counter{keyHash{tag: tag}.getCounter(probeRule)}
	b.addDecision([]store.Check{{Rule: probeRule, Cost: 1, Mode: store.Force}}, key)
	b.addDecision([]store.Check{{Rule: probeRule, Mode: store.Clear}}, key)
	return b
}

// permissionScript runs, on an absent key, the commands of decide.lua that a probe does
// not use. A user without permission for them would pass probes and fail decisions.
// LTRIM is first because a full Redis accepts it, and then accepts the other writes.
var permissionScript = rueidis.NewLuaScript(`
redis.call('LTRIM', KEYS[1], 0, -1)
redis.call('SET', KEYS[1], '', 'XX', 'PX', 1)
redis.call('SETRANGE', KEYS[1], 0, '')
redis.call('LINDEX', KEYS[1], 0)
local reply = redis.pcall('LSET', KEYS[1], 0, '')
return string.find(reply.err, 'no such key') or reply`)

// detectSharding reports whether a script on the new client c is limited to one hash tag.
// A sharded Redis behind one endpoint has no slot map, and may accept other commands
// across slots, so the test is a script on two tags.
func (s *Store) detectSharding(c *client) (bool, error) {
	if c.Mode() == rueidis.ClientModeCluster {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(s.closing, s.clientOption.Dialer.Timeout+2*s.opts.Timeout)
	defer cancel()
	err := permissionScript.Exec(ctx, c, []string{s.getUnusedKey(0), s.getUnusedKey(tagCount - 1)}, nil).Error()
	if isCrossSlot(err) {
		return true, nil
	}
	return false, err
}

func (s *Store) getUnusedKey(tag uint8) string {
	return string(counter{tag: tag}.appendKey(nil, s.opts.Prefix))
}

// verifyClient returns nil if the new client c can serve the hash tag. permissionScript
// opens the connection, and the first probe loads its script. The second
// probe must complete within Options.Timeout, or a slow Redis would recover and fail repeatedly.
func (s *Store) verifyClient(c *client, tag uint8) error {
	const roundTrips = 7
	ctx, cancel := context.WithTimeout(s.closing, s.clientOption.Dialer.Timeout+roundTrips*s.opts.Timeout)
	defer cancel()
	if err := permissionScript.Exec(ctx, c, []string{s.getUnusedKey(tag)}, nil).Error(); err != nil {
		return err
	}
	var sentTick int64
	for range 2 {
		sentTick = s.tickCount.Load()
		if _, err := newProbe(tag).runScript(ctx, c, s.opts.Prefix, s.getScriptTime()); err != nil && !isOutOfMemory(err) {
			return err
		}
	}
	if s.tickCount.Load()-sentTick >= ticksPerTimeout {
		return fmt.Errorf("the Redis round trip exceeds the timeout of %v", s.opts.Timeout)
	}
	return nil
}
