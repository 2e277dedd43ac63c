package policy_test

import (
	"net/netip"
	"strings"
	"testing"
)

// FuzzRequest checks that every request matches one of two complementary limits, and
// that X-Forwarded-For entries left of an untrusted hop are ignored.
func FuzzRequest(f *testing.F) {
	f.Add("/a/..;/b%2F..\\a/1", "203.0.113.7:1, [::1], 10.0.0.2", "k=%zz&K=1")
	p := parsePolicy(f, `
trusted_proxies: 192.0.2.0/24
limits:
  inside: {when: {path: "/a/{id}"}, key: [params.id, path, query.k], rate: 1/s}
  outside: {unless: {path: "/a/{id}"}, rate: 1/s}
`)
	f.Fuzz(func(t *testing.T, path, forwardedFor, query string) {
		r := newRequest("GET /")
		r.RawPath, r.RawQuery = "/"+path, query
		r.Header["X-Forwarded-For"] = []string{forwardedFor, "198.51.100.1"}
		e, err := evaluateRequest(p, r)
		if err == nil && len(e.Matches) == 0 || e.Client.String() != "198.51.100.1" {
			t.Errorf("got %d matches and client %v, expected a match and client 198.51.100.1", len(e.Matches), e.Client)
		}
		r.Header.Set("X-Forwarded-For", forwardedFor)
		if e, _ = evaluateRequest(p, r); !e.Client.IsValid() || e.Client.Is4In6() {
			t.Errorf("got client %v, expected a valid unmapped address", e.Client)
		}
	})
}

// FuzzForwardedFor checks that the key equals the result of ParseKey for the client
// address, for any notation of that address and any client-controlled prefix.
func FuzzForwardedFor(f *testing.F) {
	f.Add("unknown, 10.0.0.1", "203.0.113.7", uint16(80))
	f.Add("[::1", "2001:db8::1%eth0", uint16(0))
	f.Add("", "::ffff:203.0.113.7", uint16(443))
	p := parsePolicy(f, "{trusted_proxies: 192.0.2.0/24, limits: {a: {rate: 1/s}}}")
	proxies := netip.MustParsePrefix("192.0.2.0/24")
	f.Fuzz(func(t *testing.T, spoofedPrefix, client string, port uint16) {
		address, err := netip.ParseAddr(client)
		expected := address.Unmap().WithZone("")
		if err != nil || proxies.Contains(expected) || strings.ContainsAny(address.Zone(), ",]") || strings.TrimSpace(client) != client {
			return
		}
		key, err := p.ParseKey(p.Limits[0], []string{p.FormatClient(p.NormalizeClient(expected))})
		if err != nil {
			t.Fatal(err)
		}
		for _, hop := range []string{client, netip.AddrPortFrom(address, port).String(), netip.AddrFrom16(address.As16()).StringExpanded()} {
			for _, lines := range [][]string{{spoofedPrefix + "," + hop}, {spoofedPrefix, hop + " ,, 192.0.2.9"}, {spoofedPrefix + ", " + hop, "192.0.2.9:1"}} {
				r := newRequest("GET /")
				r.Header["X-Forwarded-For"] = lines
				if e, err := evaluateRequest(p, r); err != nil || e.Client != expected || e.Matches[0].Key != key.Digest {
					t.Errorf("%q: got client %v, expected %v and its key: %v", lines, e.Client, expected, err)
				}
			}
		}
	})
}
