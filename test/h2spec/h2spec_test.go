// Package h2spec_test runs the h2spec conformance suite against the gateway, with net/http's
// HTTP/2 server as the reference. It is a separate module, so that h2spec is not a
// dependency of Weir.
package h2spec_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/summerwind/h2spec/config"
	"github.com/summerwind/h2spec/generic"
	"github.com/summerwind/h2spec/hpack"
	"github.com/summerwind/h2spec/http2"
	"github.com/summerwind/h2spec/spec"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

const (
	// responseDelay keeps a stream open while h2spec sends the frames that follow its request.
	responseDelay = 50 * time.Millisecond
	// maxParallelCases bounds the concurrent cases. Concurrency overlaps their timeouts.
	maxParallelCases = 16
	// minReferencePassCount detects a setup in which both servers fail every case.
	minReferencePassCount = 130
)

// attemptTimeouts has h2spec's read timeout for each attempt at a case. A case races with
// the response and with the timeout, so Weir fails it only if every attempt fails on Weir
// and passes on net/http. Each timeout exceeds the 1 s for which net/http keeps a
// connection open after GOAWAY.
var attemptTimeouts = []time.Duration{2 * time.Second, 3 * time.Second, 5 * time.Second}

func TestGatewayPassesEveryCaseThatNetHTTPPasses(t *testing.T) {
	for name, useTLS := range map[string]bool{"cleartext": false, "TLS": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			gateway, reference := startGateway(t, useTLS), startReference(t, useTLS)
			cases := listCases(generic.Spec(), http2.Spec(), hpack.Spec())
			results := make([]caseResult, len(cases))
			var wg sync.WaitGroup
			semaphore := make(chan struct{}, maxParallelCases)
			for i, c := range cases {
				semaphore <- struct{}{}
				wg.Go(func() {
					defer func() { <-semaphore }()
					results[i] = c.compareServers(gateway, reference)
				})
			}
			wg.Wait()

			var gatewayPassCount, referencePassCount int
			for i, r := range results {
				if r.gatewayErr == nil {
					gatewayPassCount++
				}
				if r.referenceErr == nil {
					referencePassCount++
				}
				switch c := cases[i]; {
				case r.isRegression():
					t.Errorf("%s (%s) passes on net/http and fails on Weir: %s", c.id, c.Desc, formatError(r.gatewayErr))
				case r.gatewayErr != nil:
					t.Logf("%s (%s) fails on both servers. Weir: %s", c.id, c.Desc, formatError(r.gatewayErr))
				case r.attemptCount > 1:
					t.Logf("%s (%s) passed on Weir in attempt %d", c.id, c.Desc, r.attemptCount)
				}
			}
			t.Logf("of %d cases, Weir passes %d and net/http %d", len(cases), gatewayPassCount, referencePassCount)
			if referencePassCount < minReferencePassCount {
				t.Errorf("net/http passes %d cases, expected at least %d", referencePassCount, minReferencePassCount)
			}
		})
	}
}

// A specCase is an h2spec case, with the ID that the h2spec command accepts.
type specCase struct {
	*spec.TestCase
	id string
}

// listCases returns the cases of groups and their subgroups, including the strict ones.
func listCases(groups ...*spec.TestGroup) (cases []specCase) {
	for _, group := range groups {
		for i, testCase := range slices.Concat(group.Tests, group.StrictTests) {
			cases = append(cases, specCase{testCase, fmt.Sprintf("%s/%d", group.ID(), i+1)})
		}
		cases = append(cases, listCases(group.Groups...)...)
	}
	return cases
}

// A caseResult holds the errors of a case's last attempt.
type caseResult struct {
	gatewayErr, referenceErr error
	attemptCount             int
}

func (r caseResult) isRegression() bool { return r.gatewayErr != nil && r.referenceErr == nil }

func (c specCase) compareServers(gateway, reference config.Config) (r caseResult) {
	for i, timeout := range attemptTimeouts {
		if r = (caseResult{c.runAttempt(gateway, timeout), c.runAttempt(reference, timeout), i + 1}); !r.isRegression() {
			break
		}
	}
	return r
}

// runAttempt runs the case on a new connection. It returns an error if the case fails or is skipped.
func (c specCase) runAttempt(target config.Config, timeout time.Duration) error {
	target.Timeout = timeout
	conn, err := spec.Dial(&target)
	if err != nil {
		return err
	}
	defer conn.Close()
	err = c.Run(&target, conn)
	// h2spec intends ECONNRESET to count as a closed connection, but does not unwrap the error.
	if failure, ok := errors.AsType[*spec.TestError](err); ok &&
		slices.Contains(failure.Expected, spec.ExpectedConnectionClosed) && strings.Contains(failure.Actual, syscall.ECONNRESET.Error()) {
		return nil
	}
	return err
}

func formatError(err error) string {
	if failure, ok := errors.AsType[*spec.TestError](err); ok {
		return fmt.Sprintf("received %s, expected %s", failure.Actual, strings.Join(failure.Expected, " or "))
	}
	return err.Error()
}

// handleRequest responds only after the request has ended. h2spec skips some flow control
// cases if the response body has fewer than 5 bytes.
func handleRequest(w http.ResponseWriter, r *http.Request) {
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
	time.Sleep(responseDelay)
	_, _ = io.WriteString(w, "response body") // Many cases close the connection first.
}

// startReference serves HTTP/1.1 and HTTP/2 on one port, as the gateway does.
func startReference(t *testing.T, useTLS bool) config.Config {
	reference := httptest.NewUnstartedServer(http.HandlerFunc(handleRequest))
	reference.Config.ErrorLog = log.New(io.Discard, "", 0)
	if useTLS {
		reference.EnableHTTP2 = true
		reference.StartTLS()
	} else {
		reference.Config.Protocols = new(http.Protocols)
		reference.Config.Protocols.SetHTTP1(true)
		reference.Config.Protocols.SetUnencryptedHTTP2(true)
		reference.Start()
	}
	t.Cleanup(func() {
		reference.CloseClientConnections() // h2spec leaves some connections open.
		reference.Close()
	})
	return newTarget(reference.Listener.Addr().String(), useTLS)
}

func startGateway(t *testing.T, useTLS bool) config.Config {
	upstream := httptest.NewServer(http.HandlerFunc(handleRequest))
	t.Cleanup(upstream.Close)
	policy := fmt.Sprintf("upstream: %s\nlimits:\n  api: {key: ip, rate: 1000000/s}\n", upstream.URL)
	if useTLS {
		pair := testcert.New(t).Server
		policy += fmt.Sprintf("tls: {cert_file: %q, key_file: %q}\n", pair.CertFile, pair.KeyFile)
	}
	node, err := server.New(server.Options{
		Load: func() (*compiler.File, error) {
			return compiler.Parse("weir.yaml", []byte(policy), compiler.Set("the test", "listen", "127.0.0.1:0"), compiler.Set("the test", "admin_listen", "127.0.0.1:0"))
		},
		Log: testutil.DiscardLogger,
	})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- node.Run(ctx) }()
	t.Cleanup(func() {
		stop()
		if err := <-stopped; err != nil {
			t.Error(err)
		}
	})
	return newTarget(node.Addr(server.Proxy), useTLS)
}

// newTarget returns the h2spec command's default settings for a server at addr.
func newTarget(addr string, useTLS bool) config.Config {
	addrPort := netip.MustParseAddrPort(addr)
	return config.Config{Host: addrPort.Addr().String(), Port: int(addrPort.Port()), Path: "/", MaxHeaderLen: 4000, TLS: useTLS, Insecure: true}
}
