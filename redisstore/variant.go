package redisstore

import (
	"context"
	"fmt"
	"maps"
	"math/bits"
	"sync"

	"github.com/redis/rueidis"

	"github.com/weir/weir/store"
)

// A featureSet holds what the checks of a batch use. It selects a variant of decide.lua
// that skips everything else. Its lowest bits are one for each store.Kind.
type featureSet uint16

const (
	multipleChecksFeature featureSet = 1 << (store.SlidingLog + 1 + iota) // a group has several checks
	otherModesFeature                                                     // a check's mode cannot refuse
	minimaFeature                                                         // a bucket is refundable or refunded
	meterFeature                                                          // a meter is written
	receiptFeature                                                        // the variant is of receipt.lua

	kindFeatures = multipleChecksFeature - 1
	logFeature   = featureSet(1) << store.SlidingLog
	variantCount = 2 * int(receiptFeature)
)

// normalize maps all combinations of several kinds to two, with and without logs, so
// that Redis caches fewer than 150 variants.
func (f featureSet) normalize() featureSet {
	if bits.OnesCount16(uint16(f&kindFeatures)) > 1 {
		f |= kindFeatures &^ logFeature
	}
	return f
}

// buildSource returns the script for batches that use at most f.
func (f featureSet) buildSource() string {
	// formatCondition returns a condition that has value unless the batch uses one of features.
	formatCondition := func(features featureSet, value bool, format string, operand any) any {
		if f&features == 0 {
			return value
		}
		return fmt.Sprintf("("+format+")", operand)
	}
	values := maps.Clone(scriptConstants)
	for name, kind := range map[string]store.Kind{
		"IS_BUCKET": store.TokenBucket, "IS_FIXED_WINDOW": store.FixedWindow,
		"IS_SLIDING_COUNTER": store.SlidingCounter, "IS_LOG": store.SlidingLog,
	} {
		if values[name] = false; f&(1<<kind) != 0 {
			values[name] = formatCondition(kindFeatures&^(1<<kind), true, "kind == %d", kind)
		}
	}
	maps.Copy(values, map[string]any{
		"CAN_REFUSE":     formatCondition(otherModesFeature, true, "mode <= %d", store.Reserve),
		"IS_CONDITIONAL": formatCondition(otherModesFeature, true, "mode <= %d", store.Shadow),
		"HAS_NEXT_CHECK": formatCondition(multipleChecksFeature, false, "nextKeyDelta ~= %d", noNextKey),

		"HAS_MULTIPLE_CHECKS": f&multipleChecksFeature != 0, "HAS_OTHER_MODES": f&otherModesFeature != 0,
		"HAS_LOGS": f&logFeature != 0, "USES_MINIMA": f&minimaFeature != 0, "HAS_METERS": f&meterFeature != 0,
	})
	if f&receiptFeature != 0 {
		return expandNames(readLuaFile("receipt.lua"), values)
	}
	return expandNames(readLuaFile("decide.lua"), values)
}

// A variant is one script in two forms. bySHA falls back to EVAL on NOSCRIPT, and neither
// is resent otherwise.
type variant struct {
	buildOnce       sync.Once
	bySHA, bySource *rueidis.Lua
}

// variants is indexed by featureSet, and filled on first use.
var variants [variantCount]variant

// runVariant runs the script for features on keys of the hash tag. The client's first call
// for each tag sends the source, since a NOSCRIPT would add a round trip to a decision.
func (c *client) runVariant(ctx context.Context, features featureSet, tag uint8, keys, args []string) rueidis.RedisResult {
	features = features.normalize()
	v := &variants[features]
	v.buildOnce.Do(func() {
		source := features.buildSource()
		v.bySHA, v.bySource = rueidis.NewLuaScript(source), rueidis.NewLuaScriptNoSha(source)
	})
	if !c.isSharded {
		tag = 0
	}
	if loadedTags := &c.loadedTags[features]; loadedTags.Load()&(1<<tag) == 0 {
		result := v.bySource.Exec(ctx, c, keys, args)
		if result.Error() == nil {
			loadedTags.Or(1 << tag)
		}
		return result
	}
	return v.bySHA.Exec(ctx, c, keys, args)
}
