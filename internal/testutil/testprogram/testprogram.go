// Package testprogram locates the external programs that tests run: proxies and a browser.
package testprogram

import (
	"os"
	"os/exec"
	"testing"
)

// Find returns the path of the first of candidates that is installed. No single package
// manager provides all of them, so if none is installed the test is skipped, or fails
// if the environment variable CI is set.
func Find(tb testing.TB, candidates ...string) string {
	tb.Helper()
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	SkipMissing(tb, candidates[0])
	return ""
}

// SkipMissing skips a test because its dependency name is not installed, or fails it if
// the environment variable CI is set.
func SkipMissing(tb testing.TB, name string) {
	tb.Helper()
	abortTest := tb.Skipf
	if os.Getenv("CI") != "" {
		abortTest = tb.Fatalf
	}
	abortTest("%s is not installed; `make test` installs it on supported platforms", name)
}
