package server

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/weir/weir/internal/policy"
)

// checkForwardingLoop returns an error if an upstream of p is a loopback address that
// listenAddress covers, since the proxy would then forward each request to itself until
// a limit refused it. It does no DNS lookup.
func checkForwardingLoop(p *policy.Policy, listenAddress string) error {
	listenHost, listenPort, _ := net.SplitHostPort(listenAddress)
	listenIP := parseHostAddress(listenHost)
	for _, route := range p.Routes() {
		for _, upstream := range route.Upstreams {
			port := cmp.Or(upstream.Port(), map[string]string{"https": "443"}[upstream.Scheme], "80")
			upstreamIP := parseHostAddress(upstream.Hostname())
			if port == listenPort && upstreamIP.IsLoopback() && (upstreamIP == listenIP || listenHost == "" || listenIP.IsUnspecified()) {
				return fmt.Errorf("the upstream %s is Weir's own address; set a different one with --listen", upstream.Host)
			}
		}
	}
	return nil
}

func parseHostAddress(host string) netip.Addr {
	if strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	}
	address, _ := netip.ParseAddr(host)
	return address
}
