package config_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
)

func parseSettings(t *testing.T, text string, options config.ParseOptions) (config.Settings, *config.JWT, yamlfile.Problems) {
	t.Helper()
	file, err := yamlfile.Parse("weir.yaml", []byte(text), 1<<10)
	if err != nil {
		t.Fatal(err)
	}
	settings, jwt := config.Parse(file.Root().Fields("listen", "tls", "timeouts", "store", "jwt"), options)
	return settings, jwt, file.Problems()
}

func TestParseAppliesDefaultsAndResolvesPaths(t *testing.T) {
	settings, jwt, problems := parseSettings(t, "{listen: 9000, tls: {cert_file: a.crt, key_file: a.key}, timeouts: {idle: 2min}}", config.ParseOptions{BaseDirectory: "etc"})
	if len(problems) > 0 || jwt != nil {
		t.Fatalf("got problems %v and JWT %v, expected neither", problems, jwt)
	}
	if expected := (config.Listeners{Proxy: ":9000", Admin: "127.0.0.1:8089"}); settings.Listeners != expected {
		t.Errorf("got %+v, expected %+v", settings.Listeners, expected)
	}
	if proxy := settings.Proxy; proxy.CertFile != filepath.Join("etc", "a.crt") || proxy.IdleTimeout != 2*time.Minute || proxy.HeaderTimeout != 10*time.Second {
		t.Errorf("got %+v, expected etc/a.crt, an idle timeout of 2min and a header timeout of 10s", proxy)
	}
}

func TestParseRecordsEveryProblem(t *testing.T) {
	options := config.ParseOptions{ValidateStoreURL: func(string) error { return errors.New("unsupported scheme") }}
	_, _, problems := parseSettings(t, "listen: everywhere\nstore: {url: x}\njwt: {secret: short}\n", options)
	if len(problems) != 3 || !strings.Contains(problems[1].Message, "unsupported scheme") {
		t.Errorf("got %v, expected one problem for each of 3 lines", problems)
	}
}
