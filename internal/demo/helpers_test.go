package demo

import (
	"context"
	"encoding/json"
	"net"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

// A runningDemo is a demo under test. Its URLs are parsed from its terminal output.
type runningDemo struct {
	*testing.T
	dashboardURL string
	gatewayURLs  []string
	output       testutil.SyncBuffer
}

// startDemo runs a demo whose configured listen addresses are in use, so that it selects
// free ports. If redisURL is empty, it uses the memory store.
func startDemo(t *testing.T, redisURL string) *runningDemo {
	occupiedListener, err := net.Listen("tcp", anyPort)
	requireNoError(t, err)
	address := occupiedListener.Addr().String()
	d := &runningDemo{T: t}
	ctx, stop := context.WithCancel(context.Background()) // t.Context would stop the demo before the browser's cleanup.
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := Run(ctx, Options{Listen: address, AdminListen: address, Redis: redisURL, Out: &d.output, Redraw: true}); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(func() { stop(); wg.Wait(); occupiedListener.Close() })

	match := d.waitForOutput(`(?s)Dashboard: (\S+).*curl -i (\S+)/hello.*curl -i (\S+)/hello`)
	d.dashboardURL, d.gatewayURLs = match[1], match[2:]
	return d
}

// waitForOutput waits until the terminal output matches pattern, and returns the
// submatches.
func (d *runningDemo) waitForOutput(pattern string) (match []string) {
	d.Helper()
	testutil.WaitUntil(d.T, "terminal output that matches "+pattern, func() bool {
		match = regexp.MustCompile(pattern).FindStringSubmatch(d.output.String())
		return match != nil
	})
	return match
}

// sendRequest sends GET path to a gateway as customer, and returns the status and the
// X-RateLimit-Limit header.
func (d *runningDemo) sendRequest(gatewayIndex int, path, customer string) (status int, limit string) {
	d.Helper()
	request, err := http.NewRequestWithContext(d.Context(), http.MethodGet, d.gatewayURLs[gatewayIndex]+path, nil)
	requireNoError(d.T, err)
	request.Header.Set("X-Customer", customer)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	requireNoError(d.T, err)
	defer response.Body.Close()
	return response.StatusCode, response.Header.Get("X-RateLimit-Limit")
}

// callAdminAPI sends a request to /v1/path and decodes the response. The method is GET if
// body is empty, and otherwise POST.
func callAdminAPI[Out any](d *runningDemo, path, body string) (out Out, status int) {
	d.Helper()
	ctx, cancel := context.WithTimeout(d.Context(), testutil.WaitTimeout)
	defer cancel()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(ctx, method, d.dashboardURL+"v1/"+path, strings.NewReader(body))
	requireNoError(d.T, err)
	response, err := http.DefaultClient.Do(request)
	requireNoError(d.T, err)
	defer response.Body.Close()
	requireNoError(d.T, json.NewDecoder(response.Body).Decode(&out))
	return out, response.StatusCode
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
