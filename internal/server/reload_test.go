package server

import (
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server/admin"
)

// A watchFixture is a server without listeners that watches its files on a fake clock.
type watchFixture struct {
	*Server
	t         *testing.T
	directory string
}

func runWithWatcher(t *testing.T, text string, test func(f watchFixture)) {
	limiter, err := weir.New()
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		f := watchFixture{t: t, directory: t.TempDir()}
		f.writeFile("weir.yaml", text)
		loadFile := func() (*compiler.File, error) { return compiler.Load(filepath.Join(f.directory, "weir.yaml")) }
		p, err := loadFile()
		if err != nil {
			t.Fatal(err)
		}
		log := slog.New(slog.NewTextHandler(t.Output(), nil))
		f.Server = &Server{opts: Options{Load: loadFile}, startupFile: p, currentFile: p, log: log, metrics: admin.NewMetrics(""), engine: engine.New(p.Policy, limiter, log)}
		f.rls = envoy.New(f.engine, log)
		go f.watchPolicy(t.Context())
		test(f)
	})
}

func (f watchFixture) writeFile(name, text string) {
	if err := os.WriteFile(filepath.Join(f.directory, name), []byte(text), 0o600); err != nil {
		f.t.Fatal(err)
	}
}

// assertReloadAfterWrite writes text to the file called name, advances the clock by
// delay, and checks that the policy was replaced if and only if expectReload is set.
func (f watchFixture) assertReloadAfterWrite(expectReload bool, delay time.Duration, name, text string) {
	f.t.Helper()
	previousPolicy := f.engine.Policy()
	f.writeFile(name, text)
	synctest.Sleep(delay)
	if reloaded := f.engine.Policy() != previousPolicy; reloaded != expectReload {
		f.t.Errorf("%v after writing %q: reloaded is %v, expected %v", delay, text, reloaded, expectReload)
	}
}

const singleLimitPolicy = "limits:\n  a: {rate: 1/s}\n"

func TestReloadIsDebouncedDuringWrites(t *testing.T) {
	runWithWatcher(t, singleLimitPolicy, func(f watchFixture) {
		f.assertReloadAfterWrite(false, time.Minute, "weir.yaml", singleLimitPolicy)
		text := singleLimitPolicy
		for _, name := range []string{"b", "c", "d", "e", "f", "g", "h", "i"} {
			text += "  " + name + ": {rate: 1/s}\n" // the policy is valid after each write
			f.assertReloadAfterWrite(false, 3*pollInterval, "weir.yaml", text)
		}
		f.assertReloadAfterWrite(true, time.Second, "weir.yaml", text+"# the end\n")
	})
}

func TestLookupFileChangeTriggersReload(t *testing.T) {
	runWithWatcher(t, singleLimitPolicy, func(f watchFixture) {
		f.assertReloadAfterWrite(false, time.Minute, "weir.yaml", singleLimitPolicy+"attributes: {plan: {from: headers.X-User, lookup: plans.yaml}}")
		f.assertReloadAfterWrite(true, 3*time.Second, "plans.yaml", "a: free") // weir.yaml referenced plans.yaml before it existed
		f.assertReloadAfterWrite(true, time.Second, "plans.yaml", "a: premium")
		f.assertReloadAfterWrite(false, time.Minute, "plans.yaml", "")
		f.assertReloadAfterWrite(true, time.Second, "plans.yaml", "a: free")
	})
}

func TestEnvoyFileChangeTriggersReload(t *testing.T) {
	runWithWatcher(t, singleLimitPolicy, func(f watchFixture) {
		if err := os.Mkdir(filepath.Join(f.directory, "envoy"), 0o700); err != nil {
			f.t.Fatal(err)
		}
		f.writeFile("envoy/a.yaml", "domain: a")
		f.assertReloadAfterWrite(true, time.Second, "weir.yaml", "envoy: {config: envoy}")
		f.assertReloadAfterWrite(false, time.Minute, "envoy/a.yaml", "domain: a")
		f.assertReloadAfterWrite(true, time.Second, "envoy/a.yaml", "domain: b")
		f.assertReloadAfterWrite(true, time.Second, "envoy/new.yaml", "domain: c")
		previousConfig := f.rls.Config()
		f.assertReloadAfterWrite(false, time.Minute, "envoy/new.yaml", "domain: b")
		if previousConfig == nil || f.rls.Config() != previousConfig {
			f.t.Error("expected the previous Envoy configuration to stay active")
		}
	})
}

func TestReloadRejectsPolicyWithoutUpstream(t *testing.T) {
	runWithWatcher(t, singleLimitPolicy+"upstream: http://localhost:3000\n", func(f watchFixture) {
		f.assertReloadAfterWrite(false, time.Minute, "weir.yaml", singleLimitPolicy)
	})
}

// A field added to one of these structs must also be added to listRestartSettings.
func TestEveryStartupSettingRequiresRestart(t *testing.T) {
	for _, group := range []string{"Listeners", "Store", "Proxy"} {
		for i := range reflect.ValueOf(config.Settings{}).FieldByName(group).NumField() {
			changed := &compiler.File{Policy: new(policy.Policy)}
			settings := reflect.ValueOf(changed).Elem().FieldByName(group)
			field := settings.Field(i)
			if field.Kind() == reflect.Struct {
				field = field.Field(0)
			}
			switch field.Kind() {
			case reflect.String:
				field.SetString("x")
			case reflect.Bool:
				field.SetBool(true)
			default:
				field.Set(reflect.ValueOf(1).Convert(field.Type()))
			}
			if names := listRestartSettings(&compiler.File{Policy: new(policy.Policy)}, changed); len(names) != 1 {
				t.Errorf("a change to %s.%s is reported as %q, expected one setting", group, settings.Type().Field(i).Name, names)
			}
		}
	}
}
