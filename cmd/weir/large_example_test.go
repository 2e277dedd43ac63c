package main_test

import (
	"crypto/ed25519"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// largeExample is two gateways on one Redis, serving testdata/policies/large.yaml.
type largeExample struct {
	cluster
	app    *backend
	signer jose.Signer
	policy *compiler.File
	// store is the test's own connection to the gateways' Redis.
	store *redisstore.Store
}

func startLargeExample(t *testing.T) *largeExample {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	testutil.AssertNoError(t, err)
	issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: publicKey, KeyID: "1", Use: "sig"}}})
	}))
	t.Cleanup(issuer.Close)
	e, redis := &largeExample{app: startBackend(t, "app")}, redistest.Start(t)
	e.signer, err = jose.NewSigner(jose.SigningKey{Algorithm: jose.EdDSA, Key: jose.JSONWebKey{Key: privateKey, KeyID: "1"}}, nil)
	testutil.AssertNoError(t, err)

	file := writePolicyFile(t, strings.NewReplacer(
		"https://id.example/jwks.json", issuer.URL,
		"http://chat:8080", startBackend(t, "chat").url,
		"http://app1:8080", e.app.url,
		"http://app2:8080", e.app.url,
		"timeout: 100ms", "timeout: 20s", // see longStoreTimeout
	).Replace(readFile(t, "testdata/policies/large.yaml")))
	writeFile(t, filepath.Join(filepath.Dir(file), "plans.yaml"), readFile(t, "testdata/policies/plans.yaml"))
	e.cluster = startCluster(t, 2, []string{"REDIS_URL=" + redis.URL()}, "--config", file, "--trusted-proxies=127.0.0.1")

	e.policy, err = compiler.Load(file, compiler.WithEnv(func(string) (string, bool) { return redis.URL(), true }))
	testutil.AssertNoError(t, err)
	e.store, err = redisstore.New(redis.URL(), redisstore.Options{Timeout: testutil.WaitTimeout})
	testutil.AssertNoError(t, err)
	t.Cleanup(e.store.Close)
	return e
}

// A requestFunc sends request, such as "GET /items", to node i modulo the node count.
type requestFunc func(i int, request, body string, header ...string) httpResult

func (e *largeExample) newRequestFunc(t *testing.T, client *http.Client, identityHeaders ...string) requestFunc {
	return func(i int, request, body string, header ...string) httpResult {
		method, path, _ := strings.Cut(request, " ")
		return sendRequest(t, client, method, e.selectNode(i).url+path, body, append(header, identityHeaders...)...)
	}
}

func (e *largeExample) newUserRequestFunc(t *testing.T, client *http.Client, name string) requestFunc {
	token, err := jwt.Signed(e.signer).Claims(jwt.Claims{
		Subject: name, Issuer: "https://id.example", Audience: jwt.Audience{"api"}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour)),
	}).Serialize()
	testutil.AssertNoError(t, err)
	return e.newRequestFunc(t, client, "Authorization", "Bearer "+token, "Content-Type", "application/json")
}

func (c requestFunc) bindRequest(request, body string, header ...string) func(int) httpResult {
	return func(i int) httpResult { return c(i, request, body, header...) }
}

// setUsage writes the usage of limit for user directly to the store, since a test cannot
// reliably send enough requests to reach usage before the bucket refills.
func (e *largeExample) setUsage(t *testing.T, limit, user string, usage int64) {
	var evaluation policy.Evaluation
	input := policy.Input{Request: &policy.StaticRequest{HTTPMethod: "GET", RawPath: "/"}, Attributes: []policy.AttributeValue{{Name: "user", Value: user}}}
	if err := evaluation.Run(e.policy.Policy, &input); err != nil {
		t.Fatal(err)
	}
	for _, m := range evaluation.Matches {
		if m.Limit.Name == limit {
			testutil.AssertNoError(t, e.store.Decide(t.Context(), []weir.Check{{Rule: m.Rates[0].Rule, Key: m.Key, Mode: store.Clear}}))
			testutil.AssertNoError(t, e.store.Decide(t.Context(), []weir.Check{{Rule: m.Rates[0].Rule, Key: m.Key, Mode: store.Force, Cost: usage}}))
		}
	}
}

func assertRefusedBy(t *testing.T, result httpResult, status int, limit string) {
	t.Helper()
	testutil.AssertEqual(t, "status", result.status, status)
	assertContains(t, result.body, `"limit":"`+limit+`"`)
}

func TestLargeExample(t *testing.T) {
	t.Parallel()
	e := startLargeExample(t)
	t.Run("anonymous", e.testAnonymous)
	t.Run("api", e.testPlans)
	t.Run("per-channel", e.testChannels)
	t.Run("daily", e.testShadow)
	for i, client := range []*http.Client{http1Client, http2Client} {
		version := fmt.Sprint("http", i+1)
		t.Run("in-flight/"+version, func(t *testing.T) { e.testInFlight(t, e.newUserRequestFunc(t, client, "internal-"+version)) })
		t.Run("output-tokens/"+version, func(t *testing.T) { e.testSettlement(t, e.newUserRequestFunc(t, client, "internal-"+version)) })
		t.Run("failed-logins/"+version, func(t *testing.T) {
			e.testLogins(t, e.newRequestFunc(t, client, "X-Forwarded-For", fmt.Sprint("198.51.100.", i+1)))
		})
	}
	t.Run("backend", e.testGlobal) // runs last, because it exhausts the global limit
}

func (e *largeExample) testAnonymous(t *testing.T) {
	externalClient := e.newRequestFunc(t, http1Client, "X-Forwarded-For", "203.0.113.7")
	assertRefusedBy(t, drainBucket(t, 60, 60.0/3600, externalClient.bindRequest("GET /items", "")), 429, "anonymous")
	assertRefusedBy(t, externalClient(0, "GET /items", "", "Authorization", "Bearer not.a.token"), 429, "anonymous")
	internalClient := e.newRequestFunc(t, http1Client, "X-Forwarded-For", "10.1.2.3")
	sendConcurrently(70, internalClient.bindRequest("GET /items", "")).assertEqual(t, statusCounts{200: 70})
}

func (e *largeExample) testPlans(t *testing.T) {
	assertRefusedBy(t, drainBucket(t, 100, 100.0/60, e.newUserRequestFunc(t, http1Client, "reader").bindRequest("GET /items", "")), 429, "api")
	assertRefusedBy(t, drainBucket(t, 20, 20.0/60, e.newUserRequestFunc(t, http1Client, "writer").bindRequest("POST /items", "{}")), 429, "api")

	premium, internal := e.newUserRequestFunc(t, http1Client, "premium-1"), e.newUserRequestFunc(t, http1Client, "internal-1")
	sendConcurrently(40, premium.bindRequest("POST /items", "{}")).assertEqual(t, statusCounts{200: 40})
	policies := premium(0, "GET /items", "").header.Get("RateLimit-Policy")
	assertContains(t, policies, ";q=1250;w=60")
	assertContains(t, policies, ";q=15000;w=3600")
	sendConcurrently(300, internal.bindRequest("POST /items", "{}")).assertEqual(t, statusCounts{200: 300})
}

func (e *largeExample) testChannels(t *testing.T) {
	user := e.newUserRequestFunc(t, http1Client, "premium-chatter")
	assertRefusedBy(t, drainBucket(t, 5, 1, user.bindRequest("POST /channels/a/messages", "{}")), 429, "per-channel")
	testutil.AssertEqual(t, "response body for another channel", user(0, "POST /channels/b/messages", "{}").body, "chat")
	testutil.AssertEqual(t, "response body for a GET", user(1, "GET /channels/a/messages", "").body, "chat")
}

func (e *largeExample) testShadow(t *testing.T) {
	e.setUsage(t, "daily", "busy", 9998)
	user := e.newUserRequestFunc(t, http1Client, "busy")
	sendConcurrently(6, user.bindRequest("GET /items", "")).assertEqual(t, statusCounts{200: 6})
	testutil.AssertEqual(t, "would_refuse count", e.sumOutcomes("daily", "would_refuse"), 4)
	testutil.AssertEqual(t, "a response header names the shadow limit", strings.Contains(fmt.Sprint(user(0, "GET /items", "").header), "daily"), false)
}

func (e *largeExample) testInFlight(t *testing.T, user requestFunc) {
	releaseRequests := e.app.blockRequests(t, 100, user.bindRequest("GET /slow", "", "X-Block", "yes"))
	for i := range e.cluster {
		assertRefusedBy(t, user(i, "GET /items", ""), 429, "in-flight")
	}
	releaseRequests().assertEqual(t, statusCounts{200: 100})
	testutil.WaitUntil(t, "a concurrency slot to be released", func() bool { return user(0, "GET /items", "").status == 200 })
}

func (e *largeExample) testSettlement(t *testing.T, user requestFunc) {
	sendMessage := func(i int, model string, reserve, usage int) httpResult {
		body := fmt.Sprintf(`{"model":%q,"max_tokens":%d,"usage":{"output_tokens":%d}}`, model, reserve, usage)
		result := user(i, "POST /v1/messages", body)
		if result.status == http.StatusOK {
			testutil.AssertEqual(t, "response body", result.body, body)
		}
		return result
	}
	testutil.AssertEqual(t, "remaining after reserving the full capacity", sendMessage(0, "large", 8000, 10).header.Get("X-RateLimit-Remaining"), "0")
	// Refilling 7,900 tokens takes 59 s, so only the refund can admit this request sooner.
	refundDeadline := time.Now().Add(30 * time.Second)
	testutil.WaitUntil(t, "the refund", func() bool { return sendMessage(1, "large", 7900, 16000).status == 200 })
	testutil.AssertEqual(t, "admitted within 30 s", time.Now().Before(refundDeadline), true)
	// Without the usage beyond the limit, one token would refill in 8 ms and Retry-After
	// would be 1.
	testutil.WaitUntil(t, "the settlement to exceed the limit", func() bool { return len(sendMessage(0, "large", 1, 1).header.Get("Retry-After")) > 1 })
	assertRefusedBy(t, sendMessage(1, "large", 1, 1), 429, "output-tokens")
	testutil.AssertEqual(t, "status for another model", sendMessage(0, "small", 100, 10).status, 200)
}

func (e *largeExample) testLogins(t *testing.T, client requestFunc) {
	sendConcurrently(20, client.bindRequest("POST /login", "password=right")).assertEqual(t, statusCounts{200: 20})
	sendConcurrently(30, client.bindRequest("POST /login", "password=wrong")).assertEqual(t, statusCounts{401: 30})
	for i := range e.cluster {
		result := client(i, "POST /login", "password=right")
		assertRefusedBy(t, result, 403, "failed-logins")
		if retryAfter, _ := time.ParseDuration(result.header.Get("Retry-After") + "s"); retryAfter < time.Hour-30*time.Second || retryAfter > time.Hour {
			t.Errorf("Retry-After of the ban is %v, expected 1h", retryAfter)
		}
	}
	testutil.AssertEqual(t, "status for another path", client(0, "GET /items", "").status, 200)
}

func (e *largeExample) testGlobal(t *testing.T) {
	internalClient := e.newRequestFunc(t, http1Client, "X-Forwarded-For", "10.1.2.3")
	for i, n := range e.cluster {
		testutil.WaitUntil(t, "a delayed request", func() bool {
			e.setUsage(t, "backend", "anyone", 2000+500) // delays the next request by 250 ms
			testutil.AssertEqual(t, "status", internalClient(i, "GET /items", "").status, 200)
			return cluster{n}.sumOutcomes("backend", "delayed") > 0
		})
	}
	for i := range e.cluster {
		var result httpResult
		testutil.WaitUntil(t, "a refusal", func() bool {
			e.setUsage(t, "backend", "anyone", 2000*60)
			result = internalClient(i, "GET /items", "")
			return result.status != http.StatusOK
		})
		assertRefusedBy(t, result, 429, "backend")
	}
}
