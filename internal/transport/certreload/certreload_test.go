package certreload

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil/testcert"
)

func TestFailedReloadIsRetried(t *testing.T) {
	var log strings.Builder
	files, renewed := testcert.New(t).Server, testcert.New(t)
	config, err := NewTLSConfig(files.CertFile, files.KeyFile, slog.New(slog.NewTextHandler(&log, nil)))
	if err != nil {
		t.Fatal(err)
	}
	// Both keys have the same size, so with the same modification time no change is detected.
	copyFile := func(dstPath, srcPath string) {
		content, err := os.ReadFile(srcPath)
		if err := errors.Join(err, os.WriteFile(dstPath, content, 0o600), os.Chtimes(dstPath, time.Time{}, time.Unix(1e9, 0))); err != nil {
			t.Fatal(err)
		}
	}
	isServingRenewed := func() bool {
		keyPair, _ := config.GetCertificate(nil)
		return bytes.Equal(keyPair.Certificate[0], renewed.ServerConfig().Certificates[0].Certificate[0])
	}

	copyFile(files.CertFile, renewed.Server.CertFile)
	copyFile(files.KeyFile, renewed.Client.KeyFile)
	for range 2 {
		if isServingRenewed() {
			t.Fatal("the renewed certificate is served with a mismatched key, expected the old certificate")
		}
	}
	if copyFile(files.KeyFile, renewed.Server.KeyFile); !isServingRenewed() || strings.Count(log.String(), "cannot reload") != 1 {
		t.Errorf("expected the renewed certificate after one warning; log:\n%s", &log)
	}
}
