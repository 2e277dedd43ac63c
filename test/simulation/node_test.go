package simulation

import (
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/distributed"
	"github.com/weir/weir/internal/testutil"
)

// A node simulates one Weir process.
type node struct {
	connection *connection
	limiter    *weir.Limiter
	engine     *engine.Engine
	// unflushed lists the charges that the node has written since its buffer was last empty.
	unflushed []*charge
	// failedSettlements lists the charges whose settlement returned an error on this node,
	// which applies the settlement if the failed call consumed the nonce.
	failedSettlements []*charge
}

func (s *simulation) startNode() *node {
	n := &node{connection: &connection{server: s.server}}
	n.connection.onIncomplete = func(c *weir.Check, outcomeKnown bool) { s.recordIncompleteCheck(n, c, outcomeKnown) }
	n.limiter = testutil.Must(weir.New(weir.WithStore(n.connection), weir.WithLogger(testutil.DiscardLogger)))
	n.engine = engine.New(s.policy, n.limiter, testutil.DiscardLogger)
	return n
}

func (n *node) getDistributed() *distributed.Limiter { return n.engine.Limiter().Distributed() }
func (n *node) hasBufferedWrites() bool              { return n.getDistributed().Stats().Pending > 0 }

// waitForWriteBack reports whether the node's buffer became empty within timeout. Unlike
// Limiter.Flush, it polls only when the node is idle, which keeps a run deterministic.
func (n *node) waitForWriteBack(timeout time.Duration) bool {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); {
		if advanceTime(7 * time.Millisecond); !n.hasBufferedWrites() {
			return true
		}
	}
	return false
}

// recordWrites marks charges as delayed and appends them to n.unflushed if n has buffered
// writes. Otherwise it clears n.unflushed.
func (n *node) recordWrites(charges []*charge) {
	if !n.hasBufferedWrites() {
		n.unflushed = nil
		return
	}
	for _, c := range charges {
		c.delayed = true
	}
	n.unflushed = append(n.unflushed, charges...)
}

// restartNode replaces a node. After a crash, its buffered writes and the settlements of
// its requests are lost. A graceful restart exports the buffered writes to the new node.
func (s *simulation) restartNode(index int, crash bool) {
	oldNode := s.nodes[index]
	if crash {
		s.counts["crashes"]++
		oldNode.connection.close()
	} else {
		s.counts["restarts"]++
	}
	s.endRequests(func(r *request) bool {
		if r.node != oldNode || r.admission == nil {
			return false
		}
		s.endRequest(r)
		if crash {
			markUncertain(r.charges)
		}
		return true
	})
	var saved []distributed.SavedWrite
	if !crash {
		oldNode.waitForWriteBack(130 * time.Millisecond)
		oldNode.connection.close()
		saved = oldNode.getDistributed().Export()
	} else if oldNode.hasBufferedWrites() {
		markUncertain(oldNode.unflushed)
		s.lostNonce = true
	}
	s.nodes[index] = s.startNode()
	s.nodes[index].getDistributed().Import(saved)
	s.nodes[index].recordWrites(oldNode.unflushed)
}

func markUncertain(charges []*charge) {
	for _, c := range charges {
		c.uncertain = true
	}
}
