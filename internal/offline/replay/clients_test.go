package replay

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"
)

func (c *refusedClients) addRefusalByName(name string, timeMicros int64) {
	sum := sha256.Sum256([]byte(name))
	c.addRefusal(decodeClientID(base64.RawURLEncoding.EncodeToString(sum[:16])), timeMicros, func() string { return name })
}

func TestTopClientsMatchExactCounts(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 1))
	for iteration := range 200 {
		topN, clientCount := random.IntN(12), 1+random.IntN(400)
		actual, allClients := refusedClients{topN: topN}, make(map[string]Client)
		lastSequence := make(map[string]int)
		for i := range 1000 {
			// The most frequent clients shift over time, so evicted candidates are reinserted.
			name := fmt.Sprint((i/100*7 + random.IntN(1+random.IntN(clientCount))) % clientCount)
			timeMicros := startTime.UnixMicro() + int64(i)*1_234_567
			actual.addRefusalByName(name, timeMicros)
			second := convertMicrosToTime(timeMicros).Truncate(time.Second)
			client, found := allClients[name]
			if !found {
				client.Client, client.FirstRefusalTime = name, second
			}
			client.RefusedCount, client.LastRefusalTime = client.RefusedCount+1, second
			allClients[name], lastSequence[name] = client, i
		}
		expected := slices.SortedFunc(maps.Values(allClients), func(a, b Client) int {
			return cmp.Or(cmp.Compare(b.RefusedCount, a.RefusedCount), cmp.Compare(lastSequence[a.Client], lastSequence[b.Client]))
		})[:min(len(allClients), topN)]
		if actual.clientCount != len(allClients) || !slices.Equal(actual.listTopClients(), expected) {
			t.Fatalf("iteration %d: got %d clients with top list %v, expected %d with %v", iteration, actual.clientCount, actual.listTopClients(), len(allClients), expected)
		}
	}
}

func TestMemoryPerRefusedClient(t *testing.T) {
	const clientCount, maxBytesPerClient = 100_000, 25
	measureHeap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	initialBytes, c := measureHeap(), refusedClients{topN: 10}
	for i := range clientCount {
		c.addRefusalByName(fmt.Sprint("client-", i), 0)
	}
	if bytesPerClient := (measureHeap() - initialBytes) / clientCount; bytesPerClient > maxBytesPerClient || c.clientCount != clientCount {
		t.Errorf("%d clients take %d bytes each, expected %d and at most %d", c.clientCount, bytesPerClient, clientCount, maxBytesPerClient)
	}
}
