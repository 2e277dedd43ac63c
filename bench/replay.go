package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"time"
)

// In the generated log, each client sends all its requests within one second, half of them
// over the limit. The number of live keys is therefore independent of the log's length,
// and the expected result is the same for every algorithm.
const (
	clientsPerSecond  = 50
	requestsPerClient = 4
	replayLimit       = requestsPerClient / 2
	linesPerSecond    = clientsPerSecond * requestsPerClient
)

// weirReplay times the entire "weir replay" command on both cores. Each log line counts as
// one request.
var weirReplay = implementation{name: "Weir", runBenchmark: func(h *harness, w workload) {
	h.pinProcess(bothCores)
	lineCount := max(w.logLineCount/linesPerSecond, 1) * linesPerSecond
	policy := fmt.Sprintf("limits:\n  per-client: {rate: %d/10s, algorithm: %v}\n", replayLimit, w.algorithm)
	configPath, logPath := h.writeTempFile("weir.yaml", policy), h.writeAccessLog(lineCount)
	h.sampleEachRound(func(h *harness, s sample) { h.measureReplay(s, configPath, logPath, lineCount) })
}}

func (h *harness) measureReplay(s sample, configPath, logPath string, lineCount int) {
	cmd := h.newCommand(bothCores, nil, h.weirBinary, "replay", "--json", "--config", configPath, logPath)
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr

	start, done := time.Now(), make(chan error)
	h.requireNoError(cmd.Start())
	go func() { done <- cmd.Wait() }()
	// Poll the RSS, because a child's ru_maxrss starts at its parent's RSS.
	for ticks, running := time.Tick(10*time.Millisecond), true; running; {
		select {
		case <-ticks:
			s[metricRSS] = max(s[metricRSS], readRSSMiB(cmd.Process.Pid))
		case err := <-done:
			if running = false; err != nil {
				h.Fatalf("weir replay: %v: %s", err, &stderr)
			}
		}
	}
	s[metricThroughput] = float64(lineCount) / time.Since(start).Seconds()
	s[metricCPU] = 1e6 * (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds() / float64(lineCount)

	var report struct{ Requests, Allowed int }
	h.requireNoError(json.Unmarshal(stdout.Bytes(), &report))
	expectedAllowed := lineCount / requestsPerClient * replayLimit
	if report.Requests != lineCount || report.Allowed < expectedAllowed {
		h.Fatalf("replay counted %d requests and allowed %d, expected %d and %d", report.Requests, report.Allowed, lineCount, expectedAllowed)
	}
	s[metricExcess] = float64(report.Allowed - expectedAllowed)
}

// writeAccessLog writes lineCount lines in the combined log format, and returns the file's
// path.
func (h *harness) writeAccessLog(lineCount int) string {
	file, err := os.Create(h.writeTempFile("access.log", ""))
	h.requireNoError(err)
	defer file.Close()
	out, start := bufio.NewWriterSize(file, mebibyte), time.Date(2026, time.March, 2, 0, 0, 0, 0, time.UTC)
	for second := range lineCount / linesPerSecond {
		timestamp := start.Add(time.Duration(second) * time.Second).Format("02/Jan/2006:15:04:05 -0700")
		for i := range linesPerSecond {
			client := second*clientsPerSecond + i%clientsPerSecond
			fmt.Fprintf(out, `10.%d.%d.%d - - [%s] "GET /products/%d?page=2 HTTP/1.1" 200 5120 "https://shop.example/" "%s"`+"\n",
				byte(client>>16), byte(client>>8), byte(client), timestamp, (client+i)%10_000, userAgent)
		}
	}
	h.requireNoError(out.Flush())
	return file.Name()
}
