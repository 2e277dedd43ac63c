package main

import (
	"strconv"
	"time"

	"github.com/weir/weir/internal/testutil/redistest"
)

// A redisBackend is the Redis deployment of a run. It is the zero value for storeMemory.
type redisBackend struct {
	addr, url string
	nodes     []*redistest.Server
}

func (h *harness) startBackend(kind storeKind) redisBackend {
	switch kind {
	case storeMemory:
		return redisBackend{}
	case storeCluster:
		cluster := redistest.StartCluster(h, 3, 0, "--cluster-node-timeout", "15000")
		return redisBackend{cluster.Nodes[0].Addr, cluster.URL(), cluster.Nodes}
	}
	node := redistest.Start(h)
	b := redisBackend{node.Addr, node.URL(), []*redistest.Server{node}}
	if kind == storeDelayedRedis {
		proxy := redistest.StartProxy(h, node)
		proxy.SetLatency(time.Millisecond)
		b.addr, b.url = proxy.Addr, proxy.URL()
	}
	return b
}

// sumInfoFields sums the given INFO fields over all nodes of b.
func (h *harness) sumInfoFields(b redisBackend, fields ...string) (sum float64) {
	for _, node := range b.nodes {
		for _, field := range fields {
			value, err := strconv.ParseFloat(node.Info(field), 64)
			h.requireNoError(err)
			sum += value
		}
	}
	return sum
}
