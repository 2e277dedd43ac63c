package main

import (
	"bufio"
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/valyala/fasthttp"
)

func (req request) appendHTTP1(b []byte) []byte {
	b = fmt.Appendf(b, "%s %s HTTP/1.1\r\nhost: api.example\r\n", req.method, req.path)
	for _, h := range req.headers {
		b = fmt.Appendf(b, "%s: %s\r\n", h.name, h.value)
	}
	if req.body != nil {
		b = fmt.Appendf(b, "content-length: %d\r\n", len(req.body))
	}
	return append(append(b, "\r\n"...), req.body...)
}

// dialHTTP1 returns a requestFunc that uses one connection, and reconnects after a
// response with "Connection: close".
func (e endpoint) dialHTTP1(h *harness) requestFunc {
	conn, err := e.dial()
	h.requireNoError(err)
	h.Cleanup(func() { conn.Close() })
	var (
		reader        = bufio.NewReader(conn)
		requestBuffer []byte
		response      fasthttp.Response
	)
	return func(key string) (bool, error) {
		if response.ConnectionClose() {
			conn.Close()
			newConn, err := e.dial()
			if err != nil {
				return false, err
			}
			conn = newConn
			reader.Reset(conn)
		}
		requestBuffer = e.buildRequest(e.workload, key).appendHTTP1(requestBuffer[:0])
		_ = conn.SetDeadline(time.Now().Add(waitTimeout)) // If SetDeadline fails, Write fails too.
		// A server may refuse a large upload and close the connection before the write completes.
		_, writeErr := conn.Write(requestBuffer)
		if err := response.Read(reader); err != nil {
			return false, errors.Join(writeErr, err)
		}
		return e.isAllowed(response.StatusCode(), response.Body())
	}
}

//go:embed wrk.lua
var wrkScript string

// minWrkDuration is twice the interval at which wrk polls its stop flag.
const minWrkDuration = 200 * time.Millisecond

// startWrk starts wrk at offset sentCount in keys, and returns once wrk has loaded its
// requests. The returned function waits for wrk to exit.
func (h *harness) startWrk(e endpoint, w workload, keys keyList, sentCount int) func() loadStats {
	requestCount := w.keyCount
	if w.zipf {
		requestCount = keys.len()
	}
	var requests, encoded []byte
	for i := range requestCount {
		encoded = e.buildRequest(w, keys.at((sentCount+i)%requestCount)).appendHTTP1(encoded[:0])
		requests = fmt.Appendf(requests, "%d\n%s", len(encoded), encoded)
	}
	url := "http://" + e.addr
	if e.tlsConfig != nil {
		url = "https://" + e.addr
	}
	cmd := h.newCommand(loadCore, nil, "wrk", "--threads", "1", "--connections", strconv.Itoa(w.callerCount),
		"--duration", strconv.Itoa(int((h.sampleDuration + waitTimeout).Seconds())), "--timeout", strconv.Itoa(int(waitTimeout.Seconds())),
		"--script", h.writeTempFile("wrk.lua", wrkScript), url, "--", h.writeTempFile("requests", string(requests)))
	pipe, err := cmd.StderrPipe()
	h.requireNoError(err)
	h.requireNoError(cmd.Start())
	h.Cleanup(func() {
		_ = cmd.Process.Kill() // wrk has normally exited already.
		_ = cmd.Wait()
	})
	stderr := bufio.NewReader(pipe)
	if line, _ := stderr.ReadString('\n'); line != "ready\n" {
		h.Fatalf("wrk did not start: %s", line)
	}
	// wrk's --duration is in whole seconds, so SIGINT stops it, just before it polls its stop
	// flag.
	interruptTimer := time.AfterFunc(h.sampleDuration-minWrkDuration/10, func() { _ = cmd.Process.Signal(os.Interrupt) })
	h.Cleanup(func() { interruptTimer.Stop() })
	return func() (stats loadStats) {
		output, _ := io.ReadAll(stderr) // Truncated output fails to parse below.
		var elapsedMicros, socketErrorCount int
		if _, err := fmt.Fscan(bytes.NewReader(output), &stats.requestCount, &stats.refusedCount, &socketErrorCount, &elapsedMicros); err != nil {
			stats.err = fmt.Errorf("wrk: %w: %s", err, output)
		} else if socketErrorCount > 0 {
			stats.err = fmt.Errorf("wrk reported %d socket errors", socketErrorCount)
		}
		stats.elapsed = time.Duration(elapsedMicros) * time.Microsecond
		return stats
	}
}
