package engine

import "github.com/weir/weir/internal/policy"

// warnOfIgnoredClientHeader warns of an untrusted peer's client IP header, or of a missing
// client_ip_header, once each. Both make all clients of a proxy share the same counters.
func (e *Engine) warnOfIgnoredClientHeader(a *Admission) {
	switch {
	case !a.PeerTrusted:
		if !e.warnedUntrustedHeader.Load() && a.evaluation.HasUntrustedClientHeader() && !e.warnedUntrustedHeader.Swap(true) {
			e.log.Warn("ignoring "+policy.FormatHeaderName(a.policy.GetClientIPHeader())+" from a peer that is not trusted; if it is your proxy, add it to trusted_proxies, or all its clients share one limit",
				"peer", a.Client.String())
		}
	case !a.Client.IsValid() && a.Status == 0: // the request was evaluated without a client address
	case !e.warnedUnconfiguredHeader.Load():
		if name := a.evaluation.FindUnconfiguredClientHeader(); name != "" && !e.warnedUnconfiguredHeader.Swap(true) {
			e.log.Warn("a trusted proxy sent no X-Forwarded-For, so all its clients share one limit; if it sets this header, name it in client_ip_header",
				"header", policy.FormatHeaderName(name))
		}
	}
}
