package proxyprotocol

import (
	"bufio"
	"io"
	"strings"
	"testing"
	"testing/iotest"
)

func TestReadHeader(t *testing.T) {
	const (
		v2          = "\r\n\r\n\x00\r\nQUIT\n"
		v2Addresses = "\xcb\x00\x71\x07\x0a\x00\x00\x01\x30\x39\x00\x50"
		noSource    = "invalid IP"
		failure     = "error"
	)
	for _, c := range []struct{ header, payload, expected string }{
		{"PROXY TCP4 203.0.113.7 10.0.0.1 12345 80\r\n", "GET", "203.0.113.7"},
		{"PROXY TCP6 2001:db8::1 2001:db8::2 1 80\r\n", "", "2001:db8::1"},
		{"PROXY TCP6 ::ffff:203.0.113.7 ::1 1 80\r\n", "GET", "203.0.113.7"},
		{"PROXY UNKNOWN\r\n", "GET", noSource},
		{v2 + "\x21\x11\x00\x0c" + v2Addresses, "GET", "203.0.113.7"},
		{v2 + "\x21\x11\x01\x0f" + v2Addresses + "\x04\x01\x00" + strings.Repeat("\x00", 256), "GET", "203.0.113.7"},
		{v2 + "\x20\x11\x00\x0c" + v2Addresses, "GET", noSource}, // LOCAL
		{v2 + "\x20\x00\x00\x00", "GET", noSource},
		{"", "G", noSource},
		{"", "PROPFIND", noSource},
		{"", "\r\nGET", noSource},
		{"PROXY TCP4 nonsense\r\n", "", failure},
		{"PROXY " + strings.Repeat("1", 200), "", failure},
		{"PROXY TCP4 203", "", failure},
		{v2 + "\x21\x11\xff\xff", "", failure},
	} {
		r := bufio.NewReaderSize(iotest.OneByteReader(strings.NewReader(c.header+c.payload)), MinBufferSize)
		source, err := ReadHeader(r)
		if payload, _ := io.ReadAll(r); (err != nil) != (c.expected == failure) || err == nil && (source.String() != c.expected || string(payload) != c.payload) {
			t.Errorf("%q: source %v, payload %q, error %v; expected %s", c.header+c.payload, source, payload, err, c.expected)
		}
		if actual := HasHeader([]byte(c.header + c.payload)); actual != (c.header != "") {
			t.Errorf("HasHeader(%q) = %v", c.header+c.payload, actual)
		}
	}
}
