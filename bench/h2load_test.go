package main

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestParseH2loadOutputRejectsInvalidRuns(t *testing.T) {
	const output = `Application protocol: h2c

finished in 2.01s, 50.00 req/s, 4.20KB/s
requests: 100 total, 108 started, 100 done, 100 succeeded, 0 failed, 0 errored, 0 timeout
status codes: 100 2xx, 0 3xx, 0 4xx, 0 5xx
traffic: 8.40KB (8600) total, 6.05KB (6200) headers (space savings 38.00%), 200B (200) data
`
	expectedLines := []string{"Application protocol: h2c"}
	if stats, err := parseH2loadOutput(output, expectedLines, 2); err != nil || stats.requestCount != 100 || stats.elapsed != 2*time.Second {
		t.Errorf("stats = %+v, error = %v; expected 100 requests in 2s", stats, err)
	}
	for valid, invalid := range map[string]string{"h2c": "http/1.1", " 0 failed": " 10 failed", "0 4xx": "1 4xx", "0 5xx": "1 5xx", "(200) data": "(198) data"} {
		if _, err := parseH2loadOutput(strings.Replace(output, valid, invalid, 1), expectedLines, 2); err == nil {
			t.Errorf("output with %q was accepted, expected an error", invalid)
		}
	}
}

func TestBaselineRunsOtherBinaryInGatewayRowsOnly(t *testing.T) {
	var binaries []string
	recordBinary := func(h *harness, _ workload) { binaries = append(binaries, h.weirBinary) }
	config := newTestConfig()
	config.weirBinary = "current"
	runScenarios(t.Context(), config, addBaseline([]scenario{{implementations: []implementation{
		{name: "Weir", runBenchmark: recordBinary, runsGateway: true}, {name: "peer", runBenchmark: recordBinary},
	}}}, "released"))
	slices.Sort(binaries)
	if expected := []string{"current", "current", "released"}; !slices.Equal(binaries, expected) {
		t.Errorf("binaries = %q, expected %q", binaries, expected)
	}
}
