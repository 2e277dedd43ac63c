package policy

import (
	"cmp"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/netaddr"
)

const (
	forwardedForHeader = "X-Forwarded-For"
	forwardedHeader    = "Forwarded"
	// CloudFront appends a port to an IPv6 address without adding brackets.
	cloudFrontHeader = "Cloudfront-Viewer-Address"
)

// commonClientHeaders are the alternatives to X-Forwarded-For, in their vendors' letter case.
var commonClientHeaders = [...]string{
	"CF-Connecting-IP", "True-Client-IP", "Fastly-Client-IP", "Fly-Client-IP", "X-Azure-ClientIP", "CloudFront-Viewer-Address",
	"X-Envoy-External-Address", "X-Client-IP", "X-Real-IP", forwardedHeader,
}

var canonicalClientHeaders = func() (names [len(commonClientHeaders)]string) {
	for i, name := range commonClientHeaders {
		names[i] = http.CanonicalHeaderKey(name)
	}
	return names
}()

// FormatHeaderName returns the canonical header name in its vendor's letter case.
func FormatHeaderName(name string) string {
	if i := slices.Index(canonicalClientHeaders[:], name); i >= 0 {
		return commonClientHeaders[i]
	}
	return name
}

// GetClientIPHeader returns the canonical name of the header that has the client's address.
func (p *Policy) GetClientIPHeader() string { return cmp.Or(p.ClientIPHeader, forwardedForHeader) }

// IsClientIPHeader reports whether name is [Policy.GetClientIPHeader] in any spelling.
func (p *Policy) IsClientIPHeader(name string) bool {
	return httpheader.IsAlias(name, p.GetClientIPHeader())
}

// IsTrustedProxy reports whether address, which must be unmapped, is in trusted_proxies.
func (p *Policy) IsTrustedProxy(address netip.Addr) bool {
	return containsAddress(p.TrustedProxies, address)
}

// findClient sets e.Client and e.PeerTrusted.
func (e *Evaluation) findClient() {
	e.Client = e.input.Request.Peer().Unmap().WithZone("")
	// A peer without an address is on this machine, or is the caller of the check API.
	viaProxy := !e.Client.IsValid() || e.policy.IsTrustedProxy(e.Client)
	e.PeerTrusted, e.lacksClientHeader = viaProxy || e.input.Trusted, false
	if !viaProxy {
		return
	}
	name := e.policy.GetClientIPHeader()
	if e.readClientHeader(name); !e.Client.IsValid() && name != forwardedForHeader {
		e.readClientHeader(forwardedForHeader) // forward-auth has no other source for the peer
	}
}

// readClientHeader reads the header name from right to left while the hop that appended
// the entry is trusted. Entries further left are client-controlled.
func (e *Evaluation) readClientHeader(name string) {
	lines := e.readHeaderLines(name)
	e.lacksClientHeader = len(lines) == 0
	isChain := name == forwardedForHeader || name == forwardedHeader
	for _, line := range slices.Backward(lines) {
		for line != "" {
			var hop string
			if name == forwardedHeader {
				line, hop = cutLastUnquoted(line, ',')
			} else {
				commaIndex := strings.LastIndexByte(line, ',')
				line, hop = line[:max(commaIndex, 0)], strings.TrimSpace(line[commaIndex+1:])
			}
			if hop == "" {
				continue
			}
			address, ok := parseHop(name, hop)
			if !ok { // for a hop such as "unknown", e.Client remains the last proxy's address
				return
			}
			if e.Client = address; !isChain || !e.policy.IsTrustedProxy(address) {
				return
			}
		}
	}
}

func parseHop(headerName, hop string) (netip.Addr, bool) {
	switch headerName {
	case forwardedHeader:
		hop = findForParameter(hop)
	case cloudFrontHeader:
		hop = hop[:max(strings.LastIndexByte(hop, ':'), 0)]
	}
	return netaddr.Parse(hop)
}

// findForParameter returns the "for" parameter of an element of Forwarded (RFC 7239,
// section 4), or "" unless there is exactly one.
func findForParameter(element string) (node string) {
	count := 0
	for element != "" {
		var pair string
		element, pair = cutLastUnquoted(element, ';')
		if name, value, _ := strings.Cut(pair, "="); strings.EqualFold(name, "for") {
			node, count = strings.Trim(value, `"`), count+1
		}
	}
	if count != 1 {
		return ""
	}
	return node
}

// cutLastUnquoted splits text at the last separator outside a quoted string. It scans
// backward, so that a client's unterminated quote cannot extend over a proxy's element.
func cutLastUnquoted(text string, separator byte) (before, last string) {
	isQuoted := false
	for i := len(text) - 1; i >= 0; i-- {
		switch {
		case text[i] == separator && !isQuoted:
			return text[:i], strings.TrimSpace(text[i+1:])
		case text[i] == '"' && (!isQuoted || i == 0 || text[i-1] != '\\'):
			isQuoted = !isQuoted
		}
	}
	return "", strings.TrimSpace(text)
}

// HasUntrustedClientHeader reports whether a peer that is not trusted sent the client's address.
func (e *Evaluation) HasUntrustedClientHeader() bool {
	return !e.PeerTrusted && len(e.readHeaderLines(e.policy.GetClientIPHeader())) > 0
}

// FindUnconfiguredClientHeader returns the name of a header that a trusted proxy sent
// instead of X-Forwarded-For while client_ip_header is not set, or "".
func (e *Evaluation) FindUnconfiguredClientHeader() string {
	if !e.lacksClientHeader || e.policy.ClientIPHeader != "" {
		return ""
	}
	for _, name := range &canonicalClientHeaders {
		if len(e.readHeaderLines(name)) > 0 {
			return name
		}
	}
	return ""
}
