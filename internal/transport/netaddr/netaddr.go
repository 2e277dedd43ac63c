// Package netaddr parses client IP addresses, with one result for each address
// however it is written.
package netaddr

import (
	"net/netip"
	"strings"
)

// Parse parses an address as proxies and logs write it: with or without a port,
// brackets or a zone. An IPv4-mapped address is returned as IPv4.
func Parse(text string) (netip.Addr, bool) {
	if inner, bracketed := strings.CutPrefix(text, "["); bracketed {
		text, _, _ = strings.Cut(inner, "]")
	} else if strings.Count(text, ":") == 1 {
		text, _, _ = strings.Cut(text, ":")
	}
	address, err := netip.ParseAddr(text)
	return address.Unmap().WithZone(""), err == nil
}
