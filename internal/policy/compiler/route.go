package compiler

import (
	"net/url"
	"slices"
	"strings"
	"syscall"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/urlpath"
)

// compilePattern returns the pattern for text, and sets which limits can read route
// and params from it. It returns the root pattern if text is invalid.
func (c *compiler) compilePattern(n yamlfile.Node, text string, exact, isExemption bool) *urlpath.Pattern {
	pattern, err := c.builder.AddPattern(text, exact)
	if err != nil {
		n.ReportInvalid("%v", err)
		pattern, _ = c.builder.AddPattern("/", false)
		c.hasInvalidPattern = true
	}
	switch owner := c.currentLimit; {
	case isExemption:
	case owner == nil || owner.spec.Mode == policy.Enforce:
		c.builder.SharePattern(pattern)
	default:
		owner.spec.PrivatePatterns = append(owner.spec.PrivatePatterns, pattern)
	}
	return pattern
}

func (c *compiler) compileRoutes(fields yamlfile.Fields) {
	defaultUpstreams := readUpstreams(fields["upstream"])
	for _, n := range slices.Concat(fields["route"].Items(), fields["routes"].Items()) {
		c.compileRoute(n, defaultUpstreams)
	}
	if defaultUpstreams != nil { // an explicit route for "/" takes precedence
		c.builder.AddRoute(policy.RouteSpec{Pattern: c.compilePattern(yamlfile.Node{}, "/", false, false), Upstreams: defaultUpstreams})
	}
}

func (c *compiler) compileRoute(n yamlfile.Node, defaultUpstreams []*url.URL) {
	fields := n.Fields("path", "name", "exact", "host", "method", "upstream", "strip_prefix", "rewrite_host", "request_headers", "rate_limit")
	path := "/"
	if fields["path"].Present() {
		path = fields["path"].NonEmptyString()
	}
	spec := policy.RouteSpec{
		Pattern:     c.compilePattern(fields["path"], path, fields["exact"].Bool(false), false),
		Upstreams:   readUpstreams(fields["upstream"]),
		RewriteHost: fields["rewrite_host"].Bool(false),
		StripPrefix: fields["strip_prefix"].Bool(false),

		RequestHeaders: c.compileRequestHeaders(fields["request_headers"]),
	}
	if spec.Upstreams == nil {
		spec.Upstreams = defaultUpstreams
	}

	scope, name := policy.Clause{policy.NewPathTerm(spec.Pattern)}, spec.Pattern.Text
	if fields["host"].Present() {
		term := c.compileValueTerm(c.resolveAttribute("host", n), fields["host"])
		scope, spec.Hosts, name = append(scope, term), term.Values(), strings.Join(term.WrittenValues(), ",")+name
	}
	if fields["method"].Present() {
		term := c.compileValueTerm(c.resolveAttribute("method", n), fields["method"])
		scope, spec.Methods, name = append(scope, term), term.Values(), strings.Join(term.WrittenValues(), ",")+" "+name
	}
	hasEmptyHostList := fields["host"].Present() && spec.Hosts == nil // this problem is already recorded
	if !hasEmptyHostList && !c.builder.AddRoute(spec) && !fields["path"].HasError() {
		n.Errorf("an earlier route has the same path, host and method; merge them or change one")
	}
	if fields["name"].Present() {
		name = fields["name"].NonEmptyString()
	}
	if fields["rate_limit"].Present() {
		c.compileLimit(name, fields["rate_limit"], fields["rate_limit"], scope)
	}
}

func readUpstreams(n yamlfile.Node) (urls []*url.URL) {
	for _, item := range n.NonEmptyItems() {
		u, err := url.Parse(item.NonEmptyString())
		switch {
		case err == nil && u.Scheme == "unix":
			if isValidSocketURL(item, u) {
				urls = append(urls, &url.URL{Scheme: "unix", Opaque: u.Path}) // URL.Path is reserved for a base path
			}
		case err != nil || u.Hostname() == "" || !slices.Contains([]string{"http", "https", "h2c"}, u.Scheme):
			item.ReportInvalid("is not an upstream; write a URL such as http://localhost:3000, with http, https or h2c, or unix:///run/app.sock")
		case u.Port() != "" && !config.IsPort(u.Port()):
			item.ReportInvalid("has a port above 65535; correct it")
		case u.User != nil || u.RawQuery != "" || u.Fragment != "":
			item.Errorf("an upstream's URL takes no user, query or fragment; remove it")
		default:
			urls = append(urls, u)
		}
	}
	return urls
}

// isValidSocketURL reports whether u names a Unix socket, and otherwise reports an error on n.
func isValidSocketURL(n yamlfile.Node, u *url.URL) bool {
	const maxPathBytes = len(syscall.RawSockaddrUnix{}.Path) - 1
	switch {
	case u.Host != "" || !strings.HasPrefix(u.Path, "/") || strings.HasSuffix(u.Path, "/") || strings.Contains(u.Path, "\x00"):
		n.ReportInvalid("is not the absolute path of a socket; write three slashes, as in unix:///run/app.sock")
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		n.Errorf("an upstream's URL takes no user, query or fragment; remove it")
	case len(u.Path) > maxPathBytes:
		n.Errorf("the socket's path has %d bytes; the maximum is %d", len(u.Path), maxPathBytes)
	default:
		return true
	}
	return false
}
