package gateway

import (
	"crypto/tls"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

func TestCertificateIsReloaded(t *testing.T) {
	t.Parallel()
	f := newFixture(t, tlsHTTP1)
	f.startWithUpstream("", echoTarget)
	isServing := func(set *testcert.Set) bool {
		c, err := tls.Dial("tcp", f.addr, set.ClientConfig())
		if err == nil {
			c.Close()
		}
		return err == nil
	}
	activeFiles, renewed := f.certs.Server, testcert.New(t)
	f.assertEqual("status before the reload", f.sendGet("/").StatusCode, 200)

	f.requireNoError(os.Rename(renewed.Server.CertFile, activeFiles.CertFile))
	f.assertEqual("the old certificate while the key does not match", isServing(f.certs), true)
	f.assertLog("cannot reload the TLS certificate", "PRIVATE")

	f.requireNoError(os.Remove(activeFiles.KeyFile))
	f.assertEqual("the old certificate while the key is missing", isServing(f.certs), true)

	f.requireNoError(os.Symlink(renewed.Server.KeyFile, activeFiles.KeyFile))
	f.assertEqual("the new certificate", isServing(renewed), true)
	f.assertEqual("status on an existing connection", f.sendGet("/").StatusCode, 200)
}

func TestUpstreamFromAnUnknownCAIsNotTrusted(t *testing.T) {
	runOnTopologies(t, []topology{tlsHTTP1, tlsHTTP2}, func(f *fixture) {
		untrusted := newFixture(f.TB, f.topology)
		f.startGateway("upstream: " + untrusted.startUpstream(f.failIfForwarded))
		f.assertEqual("status", f.sendGet("/").StatusCode, 502)
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[tls:1]")
	})
}

func TestCleartextOnTLSPortReturns400(t *testing.T) {
	t.Parallel()
	f := newFixture(t, tlsHTTP1)
	f.startWithUpstream("", f.failIfForwarded)
	res := f.dialGateway().sendText(rootRequest).readResponse()
	f.assertEqual("response", fmt.Sprint(res.StatusCode, res.bodyText), "400This port expects HTTPS.\n")
}

func TestNewErrorIncludesInvalidFilePath(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	certs := testcert.New(t)
	limiter, err := weir.New()
	f.requireNoError(err)
	log := testutil.DiscardLogger
	for _, setting := range []string{"tls: {cert_file: %[1]q, key_file: %[1]q}", "upstream_ca_file: %q"} {
		file := f.parsePolicy("upstream: " + f.newUnreachableUpstream() + "\n" + fmt.Sprintf(setting, certs.Server.KeyFile))
		_, err := New(engine.New(file.Policy, limiter, log), file.Proxy, memorybudget.New(1<<20), log, nil)
		f.assertEqual(fmt.Sprint(err), err != nil && strings.Contains(err.Error(), certs.Server.KeyFile), true)
	}
}
