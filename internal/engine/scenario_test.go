package engine_test

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/offline/policytest"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// TestScenarios runs the "tests" of each policy in testdata on the memory and Redis stores.
func TestScenarios(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.yaml")
	if len(files) == 0 {
		t.Fatal("no files match testdata/*.yaml")
	}
	server := redistest.Start(t)
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			p, err := compiler.Load(file)
			if err != nil {
				t.Fatal(err)
			}
			reports := map[string][]policytest.Report{"memory": policytest.Run(p)}
			for _, test := range p.Tests {
				server.Do("FLUSHALL")
				reports["redis"] = append(reports["redis"], policytest.RunTest(p.Policy, test, func(clock func() time.Time) weir.Store {
					store, err := redisstore.New(server.URL(), redisstore.Options{Clock: clock, Timeout: time.Minute})
					if err != nil {
						t.Fatal(err)
					}
					t.Cleanup(store.Close)
					return store
				}))
			}
			for store, reports := range reports {
				for _, report := range reports {
					for _, failure := range report.Failures {
						t.Errorf("%s:%d: on %s: %s: %s", file, failure.Line, store, report.Name, failure.Message)
					}
				}
			}
		})
	}
}
