package redisstore_test

import (
	"crypto/sha256"
	"errors"
	"strings"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

func newDigestCheck(key string, rule *weir.Rule) weir.Check {
	digestRule, digest := *rule, sha256.Sum256([]byte(key))
	digestRule.KeyIsDigest = true
	return weir.Check{Rule: &digestRule, Key: string(digest[:]), Cost: 3, Mode: store.Force}
}

func TestDigestAddressesTheCounterOfItsKey(t *testing.T) {
	t.Parallel()
	n := newNode(t, redistest.Start(t).URL(), redisstore.Options{})
	for _, rule := range compileAllAlgorithms(quota) {
		byDigest := newDigestCheck("alice", rule)
		n.mustApply(byDigest, weir.Check{Rule: rule, Key: byDigest.Key, Cost: 1}) // the same bytes as a plaintext key
		if used, other := n.getUsage("alice", rule), n.getUsage(byDigest.Key, rule); used != 3 || other != 1 {
			t.Errorf("kind %d: the counters have %d and %d, expected 3 and 1", rule.Params.Kind, used, other)
		}
	}
	truncated := newDigestCheck("alice", quotaRules[0])
	truncated.Key = truncated.Key[:5]
	if err := n.store.Decide(t.Context(), []weir.Check{truncated}); !errors.Is(err, store.ErrNotApplied) || !strings.Contains(err.Error(), "has 5 bytes") {
		t.Errorf("a truncated digest got %v", err)
	}
}

// Partition cannot tell a digest from a key, so a call may have digests of several hash
// tags. The limiter then sends them one at a time.
func TestDigestsOnACluster(t *testing.T) {
	t.Parallel()
	n, rule := newNode(t, redistest.StartCluster(t, 2, 0).URL(), redisstore.Options{}), quotaRules[1]
	keys := []string{n.findKeyInPartition(0, "a"), n.findKeyInPartition(partitionCount-1, "b")}
	checks := []weir.Check{newDigestCheck(keys[0], rule), newDigestCheck(keys[1], rule)}
	if err := n.store.Decide(t.Context(), checks); !errors.Is(err, store.ErrCrossSlot) {
		t.Errorf("got %v, expected ErrCrossSlot", err)
	}
	n.mustDecide(checks...)
	for _, key := range keys {
		if used := n.getUsage(key, rule); used != 3 {
			t.Errorf("%s has %d, expected 3", key, used)
		}
	}
}
