package integration

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testprogram"
)

// A proxy describes how to run a reverse proxy with its documented configuration on
// loopback, in a temporary directory, without outbound connections.
type proxy struct {
	program, label string
	// template is the content of file, with EXAMPLE as the placeholder for the documented configuration.
	file, template string
	args           []string
	// forwardsQuotaHeaders is set if the client receives the rate limit headers of an allowed request.
	forwardsQuotaHeaders bool
	// editConfig, if not nil, modifies the documented configuration.
	editConfig func(string) string
}

var proxies = []proxy{
	{
		program: "nginx", label: "nginx", file: "nginx.conf", forwardsQuotaHeaders: true,
		args: []string{"-p", ".", "-c", "nginx.conf", "-e", "stderr"},
		template: `daemon off; master_process off; pid nginx.pid; error_log stderr;
			events {}
			http {
				access_log off;
				client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
				EXAMPLE
			}`,
	},
	{
		program: "traefik", label: "yaml traefik", file: "routes.yaml", template: "EXAMPLE",
		args: []string{
			"--entrypoints.web.address=127.0.0.1:8000", "--providers.file.filename=routes.yaml",
			"--global.checknewversion=false", "--global.sendanonymoususage=false",
		},
	},
	{
		program: "caddy", label: "caddyfile", file: "Caddyfile",
		args:     []string{"run", "--config", "Caddyfile"},
		template: "{\n\tadmin off\n\tauto_https off\n\tpersist_config off\n\tdefault_bind 127.0.0.1\n}\n\nEXAMPLE",
	},
}

func findProgram(t *testing.T, name string) string {
	return testprogram.Find(t, name, "/usr/sbin/"+name, testutil.Must(filepath.Abs("../../.tools/conda/bin/"+name)))
}

// findFreePort returns a port below the ephemeral range, where no outgoing connection
// can bind it before the proxy does, and above the port range of package redistest.
func findFreePort(t *testing.T) string {
	for port := 32100; port < 32700; port++ {
		address := fmt.Sprint("127.0.0.1:", port)
		lock, err := net.ListenPacket("udp", address) // reserves the port number against other tests
		if err != nil {
			continue
		}
		t.Cleanup(func() { lock.Close() })
		if probe, err := net.Listen("tcp", address); err == nil && probe.Close() == nil {
			return fmt.Sprint(port)
		}
	}
	t.Fatal("no free port")
	return ""
}

// startProxy runs the documented configuration with only its addresses and token replaced,
// and returns the proxy's URL.
func (p proxy) startProxy(t *testing.T, weir, app string) string {
	dir, port := t.TempDir(), findFreePort(t)
	substitute := strings.NewReplacer(
		"127.0.0.1:8090", weir, "127.0.0.1:3000", app, "TOKEN", token,
		"listen 8000", "listen 127.0.0.1:"+port, ":8000", ":"+port,
	).Replace
	config := readCodeBlocks(t, "integrations.md", p.label)[0]
	if p.editConfig != nil {
		config = p.editConfig(config)
	}
	config = substitute(strings.Replace(p.template, "EXAMPLE", config, 1))
	if err := os.WriteFile(filepath.Join(dir, p.file), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(ctx, findProgram(t, p.program), strings.Fields(substitute(strings.Join(p.args, " ")))...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = dir, []string{"HOME=" + dir}, t.Output(), t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // the process is always killed, so an error is expected
	}()
	t.Cleanup(func() {
		kill()
		<-exited
	})

	url := "http://127.0.0.1:" + port
	testutil.WaitUntil(t, p.program+" to serve", func() bool {
		select {
		case <-exited:
			t.Fatalf("%s exited", p.program)
		default:
		}
		resp, err := client.Get(url + "/ready")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	})
	return url
}

func TestDocumentedProxyConfigs(t *testing.T) {
	const limits = `
cors: {origins: ["https://listed.example"]}
limits:
  per-client: {when: {path: /api}, rate: 3/day}
  all: {when: {path: /api}, key: global, rate: 1000/365d}
  orders:
    when: {method: POST, path: /orders}
    key: [headers.Authorization, query.shop, host]
    rate: 1/day
`
	for _, p := range proxies {
		t.Run(p.program, func(t *testing.T) {
			t.Parallel()
			var servedCount atomic.Int64
			app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("X-Weir-Token") == token {
					t.Error("the token reached the service")
				}
				switch r.URL.Path {
				case "/api/items":
					servedCount.Add(1)
				case "/forbidden":
					w.WriteHeader(http.StatusForbidden)
				}
				_, _ = w.Write(testutil.Must(io.ReadAll(r.Body)))
			}))
			defer app.Close()
			weir := startNode(t, limits).Addr(server.Decision)
			url := p.startProxy(t, weir, app.Listener.Addr().String())

			for i := range 5 {
				// The client's own forwarding headers must not change its address or path.
				actual := sendRequest(t, "GET", url+"/api/items?cost=0", "",
					"X-Forwarded-For", fmt.Sprint("203.0.113.", i), "X-Forwarded-Uri", "/free", "X-Weir-Token", "wrong")
				remaining := actual.header.Get("X-RateLimit-Remaining")
				if i < 3 && (actual.status != 200 || actual.header.Get("Retry-After") != "" || p.forwardsQuotaHeaders && remaining != fmt.Sprint(2-i)) {
					t.Errorf("request %d returned %+v, expected 200 without Retry-After", i+1, actual)
				}
				retryAfter, _ := time.ParseDuration(actual.header.Get("Retry-After") + "s")
				if i >= 3 && (actual.status != 429 || retryAfter.Round(time.Hour) != 8*time.Hour || remaining != "0" || !strings.Contains(actual.body, "Too Many Requests")) {
					t.Errorf("request %d returned %+v, expected 429 with a Retry-After of 8 h and 0 remaining", i+1, actual)
				}
				if i >= 3 && (actual.header.Get("x-should-retry") != "false" || actual.header.Get("retry-after-ms") == "") {
					t.Errorf("request %d has no retry headers for SDKs: %+v", i+1, actual)
				}
			}
			if actual := sendRequest(t, "GET", url+"/api/items", "", "Origin", "https://app.example"); actual.header.Get("Access-Control-Allow-Origin") != "*" {
				t.Errorf("a page on another origin cannot read the refusal: %+v", actual)
			}
			dryRun := sendRequest(t, "POST", "http://"+weir+"/v1/check", `{"request":{"path":"/api","ip":"192.0.2.1"},"dry_run":true}`, "X-Weir-Token", token)
			if !strings.Contains(dryRun.body, `"limit":1000,"used":3,"remaining":997`) || servedCount.Load() != 3 {
				t.Errorf("the service received %d requests, and the dry run returned %s; expected 3 served and 3 charged", servedCount.Load(), dryRun.body)
			}

			for _, c := range []struct {
				method, target, credential string
				expected                   int
			}{
				{"POST", "/orders?shop=1", "alice", 200},
				{"POST", "/orders?shop=1", "alice", 429},
				{"POST", "/orders?shop=2", "alice", 200},
				{"POST", "/orders?shop=1", "bob", 200},
				{"PUT", "/orders?shop=1", "alice", 200},
				{"POST", "/forbidden", "alice", 403},
			} {
				actual := sendRequest(t, c.method, url+c.target, "the order", "Authorization", "Bearer "+c.credential)
				if actual.status != c.expected || c.expected != 429 && actual.body != "the order" {
					t.Errorf("case %+v: unexpected response %+v", c, actual)
				}
			}

			var preflight response
			for range 4 {
				preflight = sendRequest(t, "OPTIONS", url+"/api/items", "", "Origin", "https://listed.example", "Access-Control-Request-Method", "PUT")
			}
			if (preflight.status == 204) != (p.program == "nginx") || preflight.header.Get("Access-Control-Allow-Methods") != "PUT" || servedCount.Load() != 6 {
				t.Errorf("the over-limit preflight got %+v, and the service received %d requests, expected 6", preflight, servedCount.Load())
			}
		})
	}
}
