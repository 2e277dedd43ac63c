package gateway

import (
	"slices"
	"strings"

	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
)

const (
	// maxHeaderFields bounds the time of each search for a field.
	maxHeaderFields = 1000
	// maxConnectionOptions keeps the removal of the fields listed in Connection linear
	// in the header size.
	maxConnectionOptions = 32
)

// isSameToken reports whether a and b are equal, ignoring ASCII case.
func isSameToken(a, b string) bool { return httpheader.Field{Name: a}.Is(b) }

// hopByHopFields apply to a single connection (RFC 9110, section 7.6.1).
var hopByHopFields = [...]string{
	"Connection", "Keep-Alive", "Proxy-Connection", "Proxy-Authenticate", "Proxy-Authorization",
	"TE", "Transfer-Encoding", "Upgrade",
}

func isHopByHop(f httpheader.Field) bool {
	for i := range hopByHopFields {
		if f.Is(hopByHopFields[i]) {
			return true
		}
	}
	return false
}

// isForwardingField reports whether name is a field in which proxies identify the client.
func (x *exchange) isForwardingField(name string) bool {
	const prefix = "X-Forwarded-"
	return len(name) > len(prefix) && isSameToken(name[:len(prefix)], prefix) ||
		isSameToken(name, "Forwarded") || isSameToken(name, "X-Real-IP") || x.gateway.engine.Policy().IsClientIPHeader(name)
}

// hopOptions holds the hop-by-hop options of a message that are forwarded to the next hop.
type hopOptions struct {
	upgrade         string // the value of Upgrade
	listsUpgrade    bool   // Connection: upgrade
	acceptsTrailers bool   // TE: trailers
}

// removeHopByHop removes from header the hop-by-hop fields and the fields listed in
// Connection. ok is false if Connection lists more than maxConnectionOptions.
func (x *exchange) removeHopByHop(header *httpheader.List) (options hopOptions, ok bool) {
	connectionOptions := make([]string, 0, 4)
	retainedFields := (*header)[:0]
	for _, f := range *header {
		switch {
		case !isHopByHop(f):
			retainedFields = append(retainedFields, f)
		case f.Is("Upgrade"):
			options.upgrade = f.Value
		case f.Is("TE"):
			options.acceptsTrailers = options.acceptsTrailers || hasToken(f.Value, "trailers")
		case f.Is("Connection"):
			for name := range strings.SplitSeq(f.Value, ",") {
				if connectionOptions = append(connectionOptions, strings.TrimSpace(name)); len(connectionOptions) > maxConnectionOptions {
					return hopOptions{}, false
				}
			}
		}
	}
	*header = retainedFields

	for _, name := range connectionOptions {
		options.listsUpgrade = options.listsUpgrade || isSameToken(name, "Upgrade")
		// Connection must not remove the body's framing or a trusted proxy's forwarding fields.
		if !isSameToken(name, "Content-Length") && !x.isForwardingField(name) {
			header.Del(name)
		}
	}
	return options, true
}

func hasToken(list, token string) bool {
	for item := range strings.SplitSeq(list, ",") {
		if isSameToken(strings.TrimSpace(item), token) {
			return true
		}
	}
	return false
}

// isHTTPUpgrade reports whether the Upgrade value upgrade lists a protocol that would
// tunnel further HTTP requests past the rate limits.
func isHTTPUpgrade(upgrade string) bool {
	for protocol := range strings.SplitSeq(strings.ToLower(upgrade), ",") {
		protocol = strings.TrimSpace(protocol)
		if strings.HasPrefix(protocol, "h2") || strings.HasPrefix(protocol, "http") || strings.HasPrefix(protocol, "tls") {
			return true
		}
	}
	return false
}

// prepareUpstreamHeader rewrites x.header for the upstream. Host and the framing fields
// are added when the request is written.
func (x *exchange) prepareUpstreamHeader() {
	trusted := x.admission.PeerTrusted
	x.forwardedFor = x.forwardedFor[:0]
	retainedFields := x.header[:0]
	for _, f := range x.header {
		switch {
		case x.isUnderscoreAlias(f.Name), !trusted && x.isForwardingField(f.Name):
		case f.Is("X-Forwarded-For"):
			x.forwardedFor = append(append(x.forwardedFor, f.Value...), ", "...)
		default:
			retainedFields = append(retainedFields, f)
		}
	}
	x.header = retainedFields

	if x.forwardedFor = append(x.forwardedFor, x.conn.peerString...); x.conn.peerString != "" {
		x.header.Add("X-Forwarded-For", zerocopy.String(x.forwardedFor))
	}
	if !trusted || x.header.Get("X-Forwarded-Proto") == "" {
		x.header.Add("X-Forwarded-Proto", x.gateway.scheme)
	}
	if x.host != "" && (!trusted || x.header.Get("X-Forwarded-Host") == "") {
		x.header.Add("X-Forwarded-Host", x.host)
	}
	if x.hopOptions.acceptsTrailers {
		x.header.Add("TE", "trailers")
	}
	x.header.Add("Via", formatVia(x.protocol))
	x.header.ReplaceFields(x.admission.RequestHeaders())
}

// formatVia returns the Via value for a request received over protocol (RFC 9110, section 7.6.3).
func formatVia(protocol string) string {
	switch protocol {
	case "HTTP/1.1":
		return "1.1 weir"
	case "HTTP/1.0":
		return "1.0 weir"
	}
	return "2 weir"
}

// isUnderscoreAlias reports whether name equals a protected field once underscores are
// replaced by hyphens. CGI-style servers read X_Api_Key as X-Api-Key, so the upstream
// would read a different key than the engine counted.
func (x *exchange) isUnderscoreAlias(name string) bool {
	if strings.IndexByte(name, '_') < 0 {
		return false
	}
	return !x.isReadByEngine(name) && x.isProtectedField(strings.ReplaceAll(name, "_", "-"))
}

// allowsTrailer reports whether the request trailer name may be forwarded. Trailers
// arrive after the decision, and some servers merge them into the header.
func (x *exchange) allowsTrailer(name string) bool {
	return !x.isProtectedField(name) && !x.isUnderscoreAlias(name) && !isHopByHop(httpheader.Field{Name: name}) &&
		!x.gateway.engine.Policy().SetsRequestHeader(name)
}

func (x *exchange) isProtectedField(name string) bool {
	return x.isReadByEngine(name) || x.isForwardingField(name) ||
		isSameToken(name, "Content-Length") || isSameToken(name, "Transfer-Encoding")
}

func (r *request) isReadByEngine(name string) bool {
	return slices.ContainsFunc(r.namesReadByEngine, func(readName string) bool { return isSameToken(readName, name) })
}
