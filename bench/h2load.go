package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// An h2loadConfig describes h2load's connections, which share the workload's callerCount
// equally.
type h2loadConfig struct {
	connectionCount int
	tls             bool
}

func (w workload) usesH2loadTLS() bool { return w.h2load != nil && w.h2load.tls }

// listH2loadScenarios returns the HTTP/2 proxy scenarios (-suite http2).
func listH2loadScenarios() (scenarios []scenario) {
	cleartext := h2loadConfig{connectionCount: 8}
	for _, row := range []struct {
		name          string
		config        h2loadConfig
		upstream      upstreamKind
		modifyRequest func(*request, string)
	}{
		{"cleartext-8x16", cleartext, upstreamHTTP, nil},
		{"tls-8x16", h2loadConfig{connectionCount: 8, tls: true}, upstreamHTTP, nil},
		{"tls-64x2", h2loadConfig{connectionCount: 64, tls: true}, upstreamHTTP, nil},
		{"post-1KiB", cleartext, upstreamHTTP, newUploadFeature(1 << 10).modifyRequest},
		{"post-64KiB", cleartext, upstreamHTTP, newUploadFeature(64 << 10).modifyRequest},
		{"grpc-unary", cleartext, upstreamGRPC, setGRPCBody},
		{"https-upstream", cleartext, upstreamHTTPS, nil},
	} {
		// h2load varies only the URL between requests, so the key is the path, which is also a
		// valid gRPC method name.
		pathKeyFeature := feature{policyTemplate: "limits:\n  api: {key: path, QUOTA}\n", modifyRequest: func(req *request, key string) {
			req.path, req.headers = formatKeyPath(key), nil
			if row.modifyRequest != nil {
				row.modifyRequest(req, key)
			}
		}}
		scenarios = append(scenarios, scenario{
			name:            "h2load/" + row.name,
			workload:        workload{store: storeRedis, keyCount: 5000, callerCount: 128, h2load: &row.config, upstream: row.upstream, feature: pathKeyFeature},
			implementations: []implementation{weirProxy, nginxLua},
		})
	}
	return scenarios
}

func formatKeyPath(key string) string { return "/bench.Items/" + key }

func setGRPCBody(req *request, _ string) {
	message, _ := proto.Marshal(wrapperspb.String(strings.Repeat("x", 100))) // Marshal fails only on invalid UTF-8.
	req.method, req.body = http.MethodPost, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	req.addHeader("content-type", "application/grpc")
	req.addHeader("te", "trailers")
}

func (e endpoint) formatURL(path string) string {
	if e.tlsConfig != nil {
		return "https://" + e.addr + path
	}
	return "http://" + e.addr + path
}

// h2loadCipher is the only cipher suite that h2load offers. It exists only in TLS 1.3.
const h2loadCipher = "TLS_AES_128_GCM_SHA256"

// prepareH2load writes h2load's input files, starting at offset sentCount in keys. The
// returned function runs h2load for one sample.
func (h *harness) prepareH2load(e endpoint, keys keyList, sentCount int) func() loadStats {
	w := e.workload
	var urls strings.Builder
	for i := range w.keyCount {
		urls.WriteString(e.formatURL(formatKeyPath(keys.at((sentCount+i)%w.keyCount))) + "\n")
	}
	connectionCount := min(w.h2load.connectionCount, w.callerCount)
	args := []string{
		"h2load", "--clients", strconv.Itoa(connectionCount), "--max-concurrent-streams", strconv.Itoa(w.callerCount / connectionCount),
		"--input-file", h.writeTempFile("urls", urls.String()), "--tls13-ciphers", h2loadCipher, "--groups", "X25519",
		"--connection-inactivity-timeout", fmt.Sprint(waitTimeout.Milliseconds(), "ms"),
	}
	if h.sampleDuration >= minH2loadDuration {
		args = append(args, "--duration", fmt.Sprint(h.sampleDuration.Milliseconds(), "ms"))
	} else {
		args = append(args, "--requests", strconv.Itoa(2*w.callerCount))
	}
	req := w.newRequest(keys.at(0))
	for _, field := range req.headers {
		args = append(args, "--header", field.name+": "+field.value)
	}
	if req.body != nil {
		args = append(args, "--data", h.writeTempFile("body", string(req.body)))
	}
	expectedLines, responseBytes := []string{"Application protocol: h2c"}, len("ok")
	if e.tlsConfig != nil {
		expectedLines = []string{"Application protocol: h2", "Cipher: " + h2loadCipher}
	}
	if w.upstream == upstreamGRPC {
		responseBytes = len(req.body)
	}
	return func() loadStats {
		output, err := h.newCommand(loadCore, nil, args...).CombinedOutput()
		var stats loadStats
		if err == nil {
			stats, err = parseH2loadOutput(string(output), expectedLines, responseBytes)
		}
		if err != nil {
			stats.err = fmt.Errorf("h2load: %w: %s", err, strings.Join(strings.Fields(string(output[max(0, len(output)-1200):])), " "))
		}
		return stats
	}
}

// minH2loadDuration is the shortest timed sample. A shorter one could end before the first
// response, so it sends two requests per stream instead.
const minH2loadDuration = 200 * time.Millisecond

var h2loadSummaryPattern = regexp.MustCompile(`finished in \S+, ([\d.]+) req/s.*
requests: .* (\d+) succeeded, 0 failed, 0 errored, 0 timeout
status codes: \d+ 2xx, 0 3xx, 0 4xx, 0 5xx
traffic: .*\((\d+)\) data`)

// parseH2loadOutput returns an error unless output contains expectedLines and every
// request succeeded with a body of responseBytes. h2load ignores grpc-status, so only the
// missing body reveals a failed call.
func parseH2loadOutput(output string, expectedLines []string, responseBytes int) (stats loadStats, err error) {
	for _, line := range expectedLines {
		if !strings.Contains(output, line+"\n") {
			return stats, fmt.Errorf("the output has no line %q", line)
		}
	}
	match := h2loadSummaryPattern.FindStringSubmatch(output)
	if match == nil {
		return stats, errors.New("the output has no summary with 0 failed requests and only 2xx statuses")
	}
	var requestsPerSecond float64
	var dataBytes int
	if _, err := fmt.Sscan(strings.Join(match[1:], " "), &requestsPerSecond, &stats.requestCount, &dataBytes); err != nil {
		return stats, err
	}
	if dataBytes < stats.requestCount*responseBytes {
		return stats, fmt.Errorf("%d responses have %d body bytes in total, expected %d each", stats.requestCount, dataBytes, responseBytes)
	}
	// The rate is printed with more precision than the elapsed time.
	stats.elapsed = time.Duration(float64(stats.requestCount) / requestsPerSecond * float64(time.Second))
	return stats, nil
}

// connectNetHTTP returns callers that share a net/http HTTP/2 client, for the untimed
// phases. Unlike http2Conn, it supports TLS and obeys flow control.
func (e endpoint) connectNetHTTP(h *harness, callerCount int) []requestFunc {
	transport := &http.Transport{TLSClientConfig: e.tlsConfig.Clone(), Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP2(true)
	transport.Protocols.SetUnencryptedHTTP2(true)
	h.Cleanup(transport.CloseIdleConnections)
	client := &http.Client{Transport: transport, Timeout: waitTimeout}
	return newLibraryInstance(func(key string) (bool, error) {
		req := e.workload.newRequest(key)
		httpRequest, err := http.NewRequestWithContext(h.ctx, req.method, e.formatURL(req.path), bytes.NewReader(req.body))
		if err != nil {
			return false, err
		}
		for _, field := range req.headers {
			httpRequest.Header.Add(field.name, field.value)
		}
		response, err := client.Do(httpRequest)
		if err != nil {
			return false, err
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		if err != nil {
			return false, err
		}
		switch grpcStatus := cmp.Or(response.Header.Get("Grpc-Status"), response.Trailer.Get("Grpc-Status")); grpcStatus {
		case "", "0":
			return e.isAllowed(response.StatusCode, body)
		case strconv.Itoa(int(codes.ResourceExhausted)):
			return false, nil
		default:
			return false, fmt.Errorf("gRPC status %s", grpcStatus)
		}
	}).newCallers(h, callerCount)
}
