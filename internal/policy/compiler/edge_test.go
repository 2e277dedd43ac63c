package compiler_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestInvalidEdgeSettingsAreRejected(t *testing.T) {
	for text, expected := range map[string]string{
		"proxy_protocol: true":                       "trusted_proxies",
		"client_ip_header: X Real IP":                "is not a header name",
		"client_ip_header: host":                     "cannot contain a client address",
		"cors: {}":                                   "origins is missing",
		"cors: {origins: ['*']}":                     "list each origin",
		"cors: {origins: ['null']}":                  "list each origin",
		"cors: {origins: ['https://*.example.com']}": "list each origin",
		"cors: {origins: [app.example]}":             "is not an origin",
		"cors: {origins: ['https://a.example/']}":    "trailing slash",
		"cors: {origins: ['https://u@a.example']}":   "is not an origin",
		"cors: {origins: ['http://a:65536']}":        "is not an origin",
	} {
		if _, err := compiler.Parse("weir.yaml", []byte(text)); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%s: the error is %v, expected %q in it", text, err, expected)
		}
	}
}

func TestCORSOriginsAreNormalized(t *testing.T) {
	file, err := compiler.Parse("weir.yaml", []byte("cors: {origins: ['HTTPS://App.Example:443', 'http://[::1]:8080', 'capacitor://localhost']}"))
	if err != nil {
		t.Fatal(err)
	}
	if actual, expected := fmt.Sprint(file.CORSOrigins), "[https://app.example http://[::1]:8080 capacitor://localhost]"; actual != expected {
		t.Errorf("CORSOrigins = %s, expected %s", actual, expected)
	}
}
