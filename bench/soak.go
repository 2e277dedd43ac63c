package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"
)

const (
	soakRate        = 3000 // requests per second, per gateway
	soakCallerCount = 32
	soakInterval    = time.Second // between policy reloads, and between gauge samples
	// minSoakDuration is the time that the heap needs to reach a steady state. A shorter run
	// does not fail on growth.
	minSoakDuration = 2 * time.Minute
)

// runSoakTest loads one gateway per store with short-lived clients for duration, and
// reloads its policy every soakInterval. It returns an error if a request or reload fails
// or a gauge grows.
func runSoakTest(ctx context.Context, config runConfig, duration time.Duration, out io.Writer) error {
	stores := []storeKind{storeMemory, storeRedis}
	gauges, errs := make([][]gauge, len(stores)), make([]error, len(stores))
	fmt.Fprintf(config.progressOutput, "soaking for %v\n", duration)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var wg sync.WaitGroup
	for i, store := range stores {
		wg.Go(func() {
			if err := runWithHarness(ctx, config, "soak", func(h *harness) { gauges[i] = h.soakGateway(store, duration) }); err != nil && ctx.Err() == nil {
				errs[i] = fmt.Errorf("%s store: %w", store, err)
				cancel()
			}
		})
	}
	wg.Wait()
	if ctx.Err() != nil {
		return errors.Join(append(errs, errors.New("the soak test was aborted"))...)
	}

	table := [][]string{{"Store", "Gauge", "Second quarter", "Last quarter", "Status"}}
	for i, store := range stores {
		for _, g := range gauges[i] {
			secondQuarter, lastQuarter, stable := g.computeTrend()
			status := "stable"
			if duration < minSoakDuration {
				status = "inconclusive (run too short)"
			} else if !stable {
				status = "**grows**"
				errs = append(errs, fmt.Errorf("%s store: %s grows", store, g.name))
			}
			table = append(table, []string{string(store), g.name, formatNumber(secondQuarter), formatNumber(lastQuarter), status})
		}
	}
	printTable(out, fmt.Sprintf("Soak: %v at %d requests/s and a reload every %v, with no errors", duration, soakRate, soakInterval), table)
	return errors.Join(errs...)
}

// A gauge is a resource metric that must not grow during the soak test.
type gauge struct {
	name      string
	readValue func() float64
	// tolerance is the absolute growth that is treated as noise, in addition to 10%.
	tolerance float64
	samples   []float64
}

// computeTrend returns the medians of the second and last quarters of the samples, and
// whether the growth between them is within the tolerance.
func (g gauge) computeTrend() (secondQuarter, lastQuarter float64, stable bool) {
	n := len(g.samples)
	secondQuarter, lastQuarter = computeMedian(g.samples[n/4:(n+1)/2]), computeMedian(g.samples[n*3/4:])
	return secondQuarter, lastQuarter, lastQuarter <= 1.1*secondQuarter+g.tolerance
}

func (h *harness) soakGateway(store storeKind, duration time.Duration) []gauge {
	b := h.startBackend(store)
	g := h.startGateway("--listen", formatSoakPolicy(0), upstreamHTTP, b)
	gauges := []gauge{
		{name: "RSS MiB", tolerance: 2, readValue: func() float64 { return readRSSMiB(g.pid) }},
		{name: "Goroutines", tolerance: soakCallerCount, readValue: func() float64 { return g.sumMetric(`go_goroutines`) }},
	}
	if b.nodes != nil {
		gauges = append(gauges, gauge{name: "Redis MiB", tolerance: 1, readValue: func() float64 { return h.sumInfoFields(b, "used_memory") / mebibyte }})
	}

	callers := endpoint{addr: g.addr, protocol: proxyProtocol}.newInstance(g.serverProcess).newCallers(h, soakCallerCount)
	var sentCount, refusedCount int
	for version, deadline := 1, time.Now().Add(duration); version == 1 || time.Now().Before(deadline); version++ {
		h.requireNoError(os.WriteFile(g.configPath+".new", []byte(g.serverSettings+formatSoakPolicy(version)), 0o600))
		h.requireNoError(os.Rename(g.configPath+".new", g.configPath))
		// Half of the requests use a new key each. The other half use each key 50 times, which
		// exceeds the limits.
		stats, _ := runOpenLoop(callers, func(i int) string {
			if i += sentCount; i%2 == 0 {
				i -= i % 100
			}
			return formatKey(i % keyNumberOffset)
		}, soakRate, min(soakInterval, duration))
		h.requireNoError(stats.err)
		sentCount, refusedCount = sentCount+stats.requestCount, refusedCount+stats.refusedCount
		g.waitUntilReady(func() error {
			if g.sumMetric(`weir_policy_reloads_total\{result="success"\}`) < float64(version) {
				return errors.New("the policy was not reloaded")
			}
			return nil
		})
		g.requireNoFailures()
		for i := range gauges {
			gauges[i].samples = append(gauges[i].samples, gauges[i].readValue())
		}
	}
	if refusedCount == 0 || refusedCount == sentCount {
		h.Fatalf("%d of %d requests were refused, expected both admissions and refusals", refusedCount, sentCount)
	}
	return gauges
}

// formatSoakPolicy returns a policy whose rates depend on version, with one limit whose
// name is unique to version.
func formatSoakPolicy(version int) string {
	var text strings.Builder
	fmt.Fprintf(&text, "limits:\n  temporary-%d: {key: headers.X-API-Key, concurrent: 100}\n", version)
	for _, algorithm := range algorithms {
		fmt.Fprintf(&text, "  %v: {key: headers.X-API-Key, algorithm: %[1]v, rate: %d/5s}\n", algorithm, 10+version%5)
	}
	return text.String()
}
