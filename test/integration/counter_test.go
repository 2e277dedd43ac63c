package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/internal/testutil/testcert"
	"github.com/weir/weir/policy"
	"github.com/weir/weir/redisstore"
)

func TestAllFrontEndsShareOneCounter(t *testing.T) {
	app := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer app.Close()
	redis := redistest.Start(t)
	text := fmt.Sprintf("upstream: %s\nstore: {url: %q, timeout: 30s}\nlimits: {api: {key: headers.X-API-Key, rate: 10/day}}", app.URL, redis.URL())
	gateway, decisionAddr := startNode(t, text).Addr(server.Proxy), startNode(t, text).Addr(server.Decision)

	store := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{Timeout: 30 * time.Second}))
	defer store.Close()
	limit := httplimit.New(testutil.Must(policy.Parse("weir.yaml", []byte(text))), testutil.Must(weir.New(weir.WithStore(store))))
	middlewareServer := httptest.NewServer(limit(app.Config.Handler))
	defer middlewareServer.Close()

	sendGet := func(url string) (bool, string) {
		actual := sendRequest(t, "GET", url, "", "X-API-Key", "k", "X-Weir-Token", token)
		return actual.status == 200, actual.header.Get("X-RateLimit-Remaining")
	}
	frontEnds := []func() (allowed bool, remaining string){
		func() (bool, string) { return sendGet("http://" + gateway) },
		func() (bool, string) {
			actual := sendRequest(t, "POST", "http://"+decisionAddr+"/v1/check", `{"request":{"headers":{"x-api-key":"k"}}}`, "Authorization", "Bearer "+token)
			var result struct {
				Allowed bool
				Limits  []struct{ Remaining int }
			}
			testutil.Must(0, json.Unmarshal([]byte(actual.body), &result))
			return result.Allowed, fmt.Sprint(result.Limits[0].Remaining)
		},
		func() (bool, string) { return sendGet(middlewareServer.URL) },
		func() (bool, string) { return sendGet("http://" + decisionAddr + "/v1/forward-auth") },
		func() (bool, string) {
			actual := sendRequest(t, "POST", "http://"+decisionAddr+"/json", `{"domain":"d","descriptors":[{"entries":[{"key":"headers.x-api-key","value":"k"}]}]}`, "X-Weir-Token", token)
			var result struct {
				Statuses []struct{ LimitRemaining int }
			}
			testutil.Must(0, json.Unmarshal([]byte(actual.body), &result))
			return actual.status == 200, fmt.Sprint(result.Statuses[0].LimitRemaining)
		},
	}
	for i := range 15 {
		if allowed, remaining := frontEnds[i%len(frontEnds)](); allowed != (i < 10) || remaining != fmt.Sprint(max(9-i, 0)) {
			t.Errorf("request %d, front end %d: allowed %v with %s remaining", i+1, i%len(frontEnds), allowed, remaining)
		}
	}
}

func TestEnvoyMigrationExampleOverTLS(t *testing.T) {
	certs, file := testcert.New(t), filepath.Join(t.TempDir(), "edge.yaml")
	if err := os.WriteFile(file, []byte(readCodeBlocks(t, "envoy-migration.md", "yaml ratelimit")[0]), 0o600); err != nil {
		t.Fatal(err)
	}
	pair := fmt.Sprintf("{cert_file: %q, key_file: %q}\n", certs.Server.CertFile, certs.Server.KeyFile)
	node := startNode(t, readCodeBlocks(t, "envoy-migration.md", "yaml")[0]+"decision_tls: "+pair+"rls_tls: "+pair, compiler.Set("the test", "envoy.config", file))

	tlsClient := &http.Client{Transport: &http.Transport{TLSClientConfig: certs.ClientConfig()}}
	defer tlsClient.CloseIdleConnections()
	for _, expected := range []int{200, 429} {
		req := testutil.Must(http.NewRequest(http.MethodPost, "https://"+node.Addr(server.Decision)+"/json",
			strings.NewReader(`{"domain":"edge","hitsAddend":60,"descriptors":[{"entries":[{"key":"remote_address","value":"192.0.2.1"}]}]}`)))
		req.Header.Set("X-Weir-Token", token)
		resp, err := tlsClient.Do(req)
		if err != nil || resp.Body.Close() != nil || resp.StatusCode != expected {
			t.Fatalf("got %v, %v; expected %d", resp, err, expected)
		}
	}
	metrics := sendRequest(t, "GET", "http://"+node.Addr(server.Admin)+"/metrics", "").body
	if expected := `weir_envoy_descriptors_total{outcome="over_limit",rule="edge.remote_address"} 1`; !strings.Contains(metrics, expected) {
		t.Errorf("the metrics lack %s", expected)
	}

	conn := testutil.Must(grpc.NewClient(node.Addr(server.RLS), grpc.WithTransportCredentials(credentials.NewTLS(certs.ClientConfig()))))
	defer conn.Close()
	if actual, err := health.NewHealthClient(conn).Check(t.Context(), &health.HealthCheckRequest{Service: "ratelimit"}); actual.GetStatus() != health.HealthCheckResponse_SERVING {
		t.Errorf("health is %v, %v", actual, err)
	}
}
