// Package examples_test verifies the example policies, the policies in the docs and the
// JSON Schema against the policy loader.
package examples_test

import (
	"crypto/rand"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/offline/policytest"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

func globFiles(t *testing.T, pattern string) []string {
	t.Helper()
	paths, err := filepath.Glob(pattern)
	if err != nil || len(paths) == 0 {
		t.Fatalf("no file matches %s (%v)", pattern, err)
	}
	return paths
}

func withEnv(env map[string]string) compiler.Option {
	return compiler.WithEnv(func(name string) (string, bool) {
		value, found := env[name]
		return value, found
	})
}

func assertNoFailures(t *testing.T, reports ...policytest.Report) {
	t.Helper()
	for _, report := range reports {
		for _, failure := range report.Failures {
			t.Errorf("%s: line %d: %s", report.Name, failure.Line, failure.Message)
		}
	}
}

// explainedWarnings maps an example's file name to its only expected warning, which a
// comment in that file explains.
var explainedWarnings = map[string]string{
	"login.yaml":  `"reset-mails" keeps a counter for a day`,
	"stripe.yaml": `"subscription-invoices" keeps a counter for a day`,
}

func TestExamples(t *testing.T) {
	redis := redistest.Start(t)
	for _, path := range globFiles(t, "*.yaml") {
		t.Run(path, func(t *testing.T) {
			p, err := compiler.Load(path, withEnv(nil))
			if err != nil {
				t.Fatal(err)
			}
			if expected, ok := explainedWarnings[path]; ok && (len(p.Warnings) != 1 || !strings.Contains(p.Warnings.Error(), expected)) || !ok && len(p.Warnings) > 0 {
				t.Errorf("warnings:\n%v\nexpected %q", p.Warnings, expected)
			}
			if len(p.Tests) == 0 {
				t.Error("the example has no tests")
			}
			t.Run("memory", func(t *testing.T) { assertNoFailures(t, policytest.Run(p)...) })
			t.Run("redis", func(t *testing.T) {
				redis.Do("FLUSHALL")
				for _, test := range p.Tests {
					assertNoFailures(t, runTestOnRedis(t, redis, p.Policy, test))
				}
				if keyCount, _ := redis.Do("DBSIZE").AsInt64(); keyCount == 0 {
					t.Error("Redis has no keys, expected counters")
				}
			})
		})
	}
}

func runTestOnRedis(t *testing.T, redis *redistest.Server, p *policy.Policy, test compiler.Test) policytest.Report {
	t.Helper()
	return policytest.RunTest(p, test, func(clock func() time.Time) weir.Store {
		// The long timeout prevents a switch to the local fallback on a loaded machine.
		store, err := redisstore.New(redis.URL(), redisstore.Options{Prefix: rand.Text(), Clock: clock, Timeout: testutil.WaitTimeout})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { store.Close() })
		testutil.WaitUntilSuccess(t, "the Redis connection", store.Err)
		return store
	})
}
