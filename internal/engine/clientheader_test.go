package engine_test

import (
	"bytes"
	"log/slog"
	"net/netip"
	"strings"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/testutil"
)

func TestIgnoredClientHeaderIsLoggedOnce(t *testing.T) {
	const trusted = "trusted_proxies: [10.0.0.0/8]\n"
	for _, c := range []struct {
		settings string
		headers  []string
		expected string // substring of the only log line; empty if no line is expected
	}{
		{trusted, []string{"CF-Connecting-IP"}, "header=CF-Connecting-IP"},
		{trusted, []string{"X-Real-IP"}, "header=X-Real-IP"},
		{trusted, []string{"Forwarded"}, "header=Forwarded"},
		{trusted, []string{"X-Real-IP", "X-Forwarded-For"}, ""},
		{trusted, nil, ""},
		{trusted + "client_ip_header: X-Forwarded-For\n", []string{"X-Real-IP"}, ""},
		{"", []string{"X-Real-IP"}, ""},
		{"client_ip_header: x-real-ip\n", []string{"X-Real-IP"}, "ignoring X-Real-IP"},
	} {
		var log bytes.Buffer
		e := engine.New(parsePolicy(t, c.settings+"limits: {api: {rate: 1/s}}"), testutil.Must(weir.New()), slog.New(slog.NewTextHandler(&log, nil)))
		r := newGetRequest("/")
		r.Address = netip.MustParseAddr("10.0.0.1")
		for _, name := range c.headers {
			r.Header.Set(name, "203.0.113.7")
		}
		decideRequest(e, r)
		decideRequest(e, r)
		if strings.Count(log.String(), "\n") != min(len(c.expected), 1) || !strings.Contains(log.String(), c.expected) {
			t.Errorf("%+v: the log is %q, expected at most one line with %q", c, &log, c.expected)
		}
	}
}

func TestCloudFrontViewerAddressEndsWithPort(t *testing.T) {
	p := parsePolicy(t, "{trusted_proxies: 10.0.0.1, client_ip_header: CloudFront-Viewer-Address}")
	e := engine.New(p, testutil.Must(weir.New()), testutil.DiscardLogger)
	for _, expected := range []string{"203.0.113.7", "2001:db8::1", "2001:db8:1:2:3:4:5:6"} {
		r := newGetRequest("/")
		r.Address = netip.MustParseAddr("10.0.0.1")
		r.Header.Set("CloudFront-Viewer-Address", expected+":4653")
		admission := e.Decide(t.Context(), r)
		if admission.Client.String() != expected {
			t.Errorf("Client = %v, expected %s", admission.Client, expected)
		}
		admission.Finish()
	}
}
