package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/internal/testutil/testprogram"
	"github.com/weir/weir/redisstore"
)

const (
	llmAPIKey       = "key-globex"
	clientDirectory = "testdata/llmclients"
)

// An llmCluster is two nodes that run examples/llm.yaml on one Redis.
type llmCluster struct {
	t     *testing.T
	nodes [2]*server.Server
}

// startLLMCluster stops the store's clock in the middle of a month, so that no budget
// resets and no bucket refills during a test.
func startLLMCluster(t *testing.T, budget int64, upstream http.HandlerFunc) *llmCluster {
	t.Parallel()
	mock, redis := httptest.NewServer(upstream), redistest.Start(t)
	t.Cleanup(mock.Close)
	env := map[string]string{"UPSTREAM": mock.URL, "TIER_2_BUDGET": fmt.Sprint(budget)}
	c := &llmCluster{t: t}
	for i := range c.nodes {
		counters := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{
			Timeout: testutil.WaitTimeout,
			Clock:   func() time.Time { return time.Date(2027, time.March, 15, 0, 0, 0, 0, time.UTC) },
		}))
		t.Cleanup(counters.Close)
		testutil.WaitUntilSuccess(t, "the Redis connection", counters.Err)
		wrapStore := func(store server.Store) server.Store {
			store.Counters = counters
			return store
		}
		c.nodes[i] = startNodeWithStore(t, string(testutil.Must(os.ReadFile("../../examples/llm.yaml"))), wrapStore,
			compiler.Set("the test", "store.url", redis.URL()), compiler.Set("the test", "store.timeout", "1m"),
			compiler.WithEnv(func(name string) (string, bool) { return env[name], env[name] != "" }))
	}
	return c
}

func (c *llmCluster) getOrigin(callIndex int) string {
	return "http://" + c.nodes[callIndex%len(c.nodes)].Addr(server.Proxy)
}

// waitForUsage waits until both nodes report the expected usage of each named limit. An SDK
// can return on a stream's final event, before the call is settled.
func (c *llmCluster) waitForUsage(model string, expected map[string]int64) {
	c.t.Helper()
	check := fmt.Sprintf(`{"dry_run":true,"request":{"method":"POST","path":"/v1/messages","headers":{"X-Api-Key":%q},"body":{"model":%q}}}`, llmAPIKey, model)
	for _, node := range c.nodes {
		testutil.WaitUntilSuccess(c.t, "the settlement", func() error {
			var result struct {
				Limits []struct {
					Name string
					Used int64
				}
			}
			body := sendRequest(c.t, "POST", "http://"+node.Addr(server.Decision)+"/v1/check", check, "X-Weir-Token", token).body
			testutil.AssertNoError(c.t, json.Unmarshal([]byte(body), &result))
			matchCount := 0
			for _, limit := range result.Limits {
				if used, found := expected[limit.Name]; found && used == limit.Used {
					matchCount++
				}
			}
			if matchCount != len(expected) {
				return fmt.Errorf("actual %+v, expected %v", result.Limits, expected)
			}
			return nil
		})
	}
}

// An sdkCall is a line of client.js's input.
type sdkCall struct {
	API        string `json:"api"`
	Origin     string `json:"origin"`
	APIKey     string `json:"apiKey"`
	Model      string `json:"model"`
	IsStreamed bool   `json:"isStreamed"`
}

type sdkResult struct {
	Text, Error  string
	OutputTokens int64
	AttemptCount int
}

// startSDKClient runs client.js for at most WaitTimeout, and returns a function that makes one call.
func startSDKClient(t *testing.T) func(sdkCall) sdkResult {
	if _, err := os.Stat(clientDirectory + "/node_modules"); err != nil {
		testprogram.SkipMissing(t, clientDirectory+"/node_modules")
	}
	ctx, cancel := context.WithTimeout(t.Context(), testutil.WaitTimeout)
	command := exec.CommandContext(ctx, testprogram.Find(t, "node"), "client.js")
	// The SDKs read credentials and URLs from the environment, so it is not inherited.
	command.Dir, command.Env, command.Stderr = clientDirectory, []string{"PATH=" + os.Getenv("PATH")}, t.Output()
	encoder, decoder := json.NewEncoder(testutil.Must(command.StdinPipe())), json.NewDecoder(testutil.Must(command.StdoutPipe()))
	t.Cleanup(func() {
		cancel()
		_ = command.Wait() // reports the cancellation
	})
	testutil.AssertNoError(t, command.Start())
	return func(call sdkCall) (result sdkResult) {
		t.Helper()
		testutil.AssertNoError(t, encoder.Encode(call))
		if err := decoder.Decode(&result); err != nil {
			t.Fatalf("%+v returned no result: %v", call, err)
		}
		return result
	}
}

func TestSDKClientsAreChargedPricedUsage(t *testing.T) {
	const budget = 1_000_000
	var (
		nextUsage         atomic.Pointer[tokenUsage]
		upstreamCallCount atomic.Int64
	)
	c := startLLMCluster(t, budget, func(w http.ResponseWriter, r *http.Request) {
		upstreamCallCount.Add(1)
		writeModelResponse(w, r, *nextUsage.Load())
	})
	callSDK := startSDKClient(t)
	var calls []sdkCall
	for _, api := range []string{"chat", "responses", "messages"} {
		for _, isStreamed := range []bool{false, true} {
			calls = append(calls, sdkCall{API: api, APIKey: llmAPIKey, IsStreamed: isStreamed})
		}
	}

	var spent int64
	for modelIndex, model := range []string{"large-1", "small-1"} {
		var inputTokens, outputTokens int64
		for i, call := range calls {
			n := int64(i)
			usage := tokenUsage{input: 1001 + n, cacheReads: 2003 + 7*n, cacheWrites: 307 + n, output: 211 + 3*n}
			if call.API == "messages" {
				usage.oneHourCacheWrites = 101
			}
			nextUsage.Store(&usage)
			call.Model, call.Origin = model, c.getOrigin(i+modelIndex)
			if actual, expected := callSDK(call), (sdkResult{Text: "Hi", OutputTokens: usage.output, AttemptCount: 1}); actual != expected {
				t.Fatalf("%+v: actual %+v, expected %+v", call, actual, expected)
			}
			spent, outputTokens = spent+usage.computePrice(model), outputTokens+usage.output
			inputTokens += usage.input + usage.cacheWrites + usage.oneHourCacheWrites
			c.waitForUsage(model, map[string]int64{"budget": spent, "input-tokens": inputTokens, "output-tokens": outputTokens})
		}
	}

	// The last call exceeds its reservation, and overdraws the budget.
	lastUsage := &tokenUsage{input: budget / 3}
	nextUsage.Store(lastUsage)
	callSDK(sdkCall{API: "chat", Origin: c.getOrigin(0), APIKey: llmAPIKey, Model: "large-1"})
	spent += lastUsage.computePrice("large-1")
	c.waitForUsage("large-1", map[string]int64{"budget": spent})
	upstreamCallCount.Store(0)
	for i, call := range calls { // an SDK waits only before a retry, so one attempt means no wait
		call.Model, call.Origin = "small-1", c.getOrigin(i)
		testutil.AssertEqual(t, fmt.Sprintf("%+v", call), callSDK(call), sdkResult{Error: "RateLimitError", AttemptCount: 1})
	}
	testutil.AssertEqual(t, "upstream calls after the budget was spent", upstreamCallCount.Load(), 0)
	c.waitForUsage("small-1", map[string]int64{"budget": spent})
}

func TestParallelCallsDoNotOverspendBudget(t *testing.T) {
	const (
		callCount     = 200
		admittedCount = 120
		body          = `{"model":"large-1","max_tokens":1000,"stream":true}`
		reservation   = (int64(len(body))*3+3)/4 + 1000*15
		budget        = admittedCount*reservation + reservation - 1
	)
	var spent, arrivalCount, refusalCount atomic.Int64
	release := make(chan struct{})
	c := startLLMCluster(t, budget, func(w http.ResponseWriter, r *http.Request) {
		usage := tokenUsage{input: 10, cacheReads: 3, output: 1000 - arrivalCount.Add(1)*37%800}
		spent.Add(usage.computePrice("large-1"))
		select {
		case <-release:
		case <-t.Context().Done():
		}
		writeModelResponse(w, r, usage)
	})
	startCalls := func() *sync.WaitGroup {
		calls := new(sync.WaitGroup)
		for i := range callCount {
			calls.Go(func() {
				url := c.getOrigin(i) + []string{"/v1/chat/completions", "/v1/responses", "/v1/messages"}[i%3]
				request := testutil.Must(http.NewRequest(http.MethodPost, url, strings.NewReader(body)))
				request.Header.Set("X-Api-Key", llmAPIKey)
				request.Close = true
				resp, err := client.Do(request)
				if err != nil {
					refusalCount.Add(1) // so that the test does not wait for this call
					t.Error(err)
					return
				}
				defer resp.Body.Close()
				if text := string(testutil.Must(io.ReadAll(resp.Body))); strings.Contains(text, `"limit":"budget"`) {
					refusalCount.Add(1)
				} else if resp.StatusCode != http.StatusOK {
					t.Errorf("actual %d %s, expected 200 or a refusal by the budget", resp.StatusCode, text)
				}
			})
		}
		return calls
	}

	// While no call has been settled, the reservations alone decide how many are admitted.
	calls := startCalls()
	testutil.WaitUntil(t, "every call to be decided", func() bool { return arrivalCount.Load()+refusalCount.Load() == callCount })
	testutil.AssertEqual(t, "admitted calls", arrivalCount.Load(), admittedCount)
	// The second batch competes for the refunds of the first.
	close(release)
	startCalls().Wait()
	calls.Wait()
	c.waitForUsage("large-1", map[string]int64{"budget": spent.Load()})
	if spent.Load() > budget {
		t.Errorf("spent %d, expected at most %d", spent.Load(), budget)
	}
}
