package redisstore_test

import (
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/redisstore"
)

const password = "hunter2"

// assertNewFails asserts that New returns an error that contains hint and not the password.
func assertNewFails(t *testing.T, url string, opts redisstore.Options, hint string) {
	t.Helper()
	store, err := redisstore.New(url, opts)
	switch {
	case err == nil:
		t.Errorf("%s: no error; Store.Err is %v", url, store.Err())
		store.Close()
	case !strings.Contains(err.Error(), hint) || strings.Contains(err.Error(), password):
		t.Errorf("%s: got %q, expected %q and not the password", url, err, hint)
	}
}

func TestInvalidURLs(t *testing.T) {
	t.Parallel()
	// The URLs use the unused loopback port 1, in case validation accepts one.
	for url, hint := range map[string]string{
		"":                                  "not of the form",
		"127.0.0.1:1":                       "not of the form",
		":hunter2@127.0.0.1:1":              "not of the form",
		"http://:hunter2@127.0.0.1:1":       "not of the form",
		"redis://:hunter2@":                 "not of the form",
		"redis://:hunter2@127.0.0.1:port":   "not of the form",
		"redis://:hunter2@127.0.0.1:99999":  "port",
		"redis://127.0.0.1:1?addr=:port":    "port",
		"redis://:hunter2%@127.0.0.1:1":     "percent-encode",
		"redis://:hunter2#@127.0.0.1:1":     "percent-encode",
		"redis://:1/hunter2@127.0.0.1:1":    "percent-encode",
		"redis://:1/a/hunter2@127.0.0.1:1":  "percent-encode",
		"redis://:1?hunter2@127.0.0.1:1":    "percent-encode",
		"redis://:1?hunter2=a@127.0.0.1:1":  "percent-encode",
		"redis://:hunter2@127.0.0.1:1/zero": "database number",
		"unix://":                           "not of the form",

		"redis://127.0.0.1:1?sentinel_password=hunter2%": "percent-encode",
		"redis://127.0.0.1:1?sentinel_password=hunter2":  "master_set",
		"redis://127.0.0.1:1?password=hunter2":           `unknown parameter "password"`,
		"redis://127.0.0.1:1?dial_timeout=1":             "dial timeout",
		"redis://127.0.0.1:1?dial_timeout=-1s":           "dial_timeout",
		"redis://127.0.0.1:1?ca_file=ca.pem":             "use rediss://",
		"rediss://127.0.0.1:1?ca_file=absent.pem":        "ca_file",
		"rediss://127.0.0.1:1?ca_file=script.go":         "no PEM certificate",
		"rediss://127.0.0.1:1?cert_file=script.go":       "key_file",
	} {
		if redisstore.CheckURL(url) == nil {
			t.Errorf("%s passes CheckURL", url)
			continue
		}
		assertNewFails(t, url, redisstore.Options{}, hint)
	}
}

func TestInvalidOptions(t *testing.T) {
	t.Parallel()
	for hint, opts := range map[string]redisstore.Options{
		"Options.Timeout":  {Timeout: time.Microsecond},
		"Options.MaxQueue": {MaxQueue: -1},
		"brace":            {Prefix: "{weir}"},
	} {
		assertNewFails(t, "redis://127.0.0.1:1", opts, hint)
	}
}
