package policy

import (
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/transport/netaddr"
)

func containsAddress(networks []netip.Prefix, address netip.Addr) bool {
	return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(address) })
}

func (e *Evaluation) readAddress() (string, error) {
	start := len(e.textBuffer)
	e.textBuffer = e.policy.appendClient(e.textBuffer, e.Client)
	return e.getBufferedText(start), nil
}

// findClientNetwork returns the network under which address is counted, if any. IPv6
// addresses are grouped because one client can use every address in its network.
func (p *Policy) findClientNetwork(address netip.Addr) (network netip.Prefix, grouped bool) {
	if !address.Is6() || p.ipv6Prefix == address.BitLen() {
		return network, false
	}
	network, _ = address.Prefix(p.ipv6Prefix)
	return network, true
}

// appendClient appends the result of FormatClient to dst.
func (p *Policy) appendClient(dst []byte, address netip.Addr) []byte {
	if network, grouped := p.findClientNetwork(address); grouped {
		return network.AppendTo(dst)
	}
	return address.AppendTo(dst)
}

// FormatClient returns the key value for address: the address, or its IPv6 network.
func (p *Policy) FormatClient(address netip.Addr) string { return string(p.appendClient(nil, address)) }

// NormalizeClient returns the lowest address that shares a counter with address.
func (p *Policy) NormalizeClient(address netip.Addr) netip.Addr {
	if network, grouped := p.findClientNetwork(address); grouped {
		return network.Addr()
	}
	return address
}

// ParseClient is like [Policy.FormatClient] for text, which is an address or an IPv6
// network with the policy's prefix length. It returns false for any other text.
func (p *Policy) ParseClient(text string) (string, bool) {
	address, ok := netaddr.Parse(text)
	if network, err := netip.ParsePrefix(text); err == nil && network.Addr().Is6() && network.Bits() == p.ipv6Prefix {
		address, ok = network.Addr(), true
	}
	return p.FormatClient(address), ok
}
