package policy_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	compiled "github.com/weir/weir/internal/policy"
	"github.com/weir/weir/policy"
)

func TestLoad(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "weir.yaml")
	if _, err := policy.Load(file); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("error for a missing file = %v, expected fs.ErrNotExist", err)
	}
	for name, text := range map[string]string{
		"plans.yaml": "key: premium\n",
		"weir.yaml":  "attributes: {plan: {from: headers.K, lookup: plans.yaml}}\nlimits:\n  api: {key: plan, rate: \"${API_RATE}\"}\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}

	t.Setenv("API_RATE", "fast")
	_, err := policy.Load(file)
	if problems, _ := errors.AsType[policy.Problems](err); len(problems) != 1 || problems[0].Source != file || problems[0].Line != 3 {
		t.Errorf("error = %v, expected one problem on line 3 of the file", err)
	}

	t.Setenv("API_RATE", "7/min")
	p, err := policy.Load(file)
	if err != nil {
		t.Fatal(err)
	}
	if rates := compiled.Unwrap(p).Limit("api").ListRates(); len(rates) != 1 || rates[0].Rate != 7 {
		t.Errorf("rates = %v, expected one rate of 7", rates)
	}
}
