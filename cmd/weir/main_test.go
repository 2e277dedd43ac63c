package main_test

import (
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/weir/weir/internal/testutil"
)

// binaryPath is the weir executable, which TestMain builds once for all tests.
var binaryPath string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "weir")
	if err != nil {
		log.Fatal(err)
	}
	binaryPath = filepath.Join(dir, "weir")
	if out, err := exec.Command("go", "build", "-race="+strconv.FormatBool(isRaceEnabled()), "-o", binaryPath, ".").CombinedOutput(); err != nil {
		_ = os.RemoveAll(dir)
		log.Fatalf("go build: %v\n%s", err, out)
	}
	defer os.RemoveAll(dir)
	m.Run()
}

func isRaceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func TestCommands(t *testing.T) {
	t.Parallel()
	policyDirectory, err := filepath.Abs("testdata/policies")
	testutil.AssertNoError(t, err)
	testscript.Run(t, testscript.Params{
		Dir:                 "testdata/script",
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", filepath.Dir(binaryPath)+string(os.PathListSeparator)+env.Getenv("PATH"))
			env.Setenv("STATE_DIRECTORY", filepath.Join(env.WorkDir, "state"))
			env.Setenv("POLICIES", policyDirectory)
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
	})
}

func TestDocumentedPoliciesAreValid(t *testing.T) {
	t.Parallel()
	for _, page := range []string{"../../README.md", "../../docs/operations.md"} {
		blocks := strings.Split(readFile(t, page), "```yaml\n")[1:]
		if len(blocks) == 0 {
			t.Errorf("expected a YAML block in %s", page)
		}
		for _, block := range blocks {
			text, _, _ := strings.Cut(block, "```")
			if out, err := exec.Command(binaryPath, "check", writePolicyFile(t, text)).CombinedOutput(); err != nil {
				t.Errorf("%s: %v\n%s", page, err, out)
			}
		}
	}
}
