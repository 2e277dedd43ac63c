package server

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestFormatStateFileName(t *testing.T) {
	for address, expected := range map[string]string{
		":8080": "8080.state", "0.0.0.0:8080": "8080.state", "[::]:08080": "8080.state",
		"127.0.0.1:80": "127.0.0.1_80.state", "[::1]:80": "%3A%3A1_80.state", "../x:80": "..%2Fx_80.state",
		"127.0.0.1:0": "", "": "",
	} {
		if actual := formatStateFileName(address); actual != expected {
			t.Errorf("%q: actual %q, expected %q", address, actual, expected)
		}
	}
}

func TestReadPasswordFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "password")
	for content, expected := range map[string]string{
		"a b \n": "a b ", "ab\n": "ab", "\ufeffab\r\n": "ab", "\xff\xfea\x00b\x00\r\x00\n\x00": "ab", "a\x80b": "a\x80b",
		"\n": "", strings.Repeat("a", maxPasswordFileSize+1): "",
	} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if actual, err := readPasswordFile(path); actual != expected || (err != nil) != (expected == "") {
			t.Errorf("%.20q: actual %q and error %v, expected %q", content, actual, err, expected)
		}
	}
}
