// Package compiler compiles a policy file, command-line flags or limits defined in Go
// into a [policy.Policy], server settings and the file's tests.
//
// Compilation continues after an invalid value, so that one error lists every problem
// with its line; no policy is returned unless the input is entirely valid. Problems
// never quote the value of an environment variable or the key of a lookup, which may
// be secrets. docs/policy.md is the reference for the file.
package compiler

import (
	"crypto/sha256"
	"fmt"
	"hash"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

const maxFileBytes = 4 << 20

// A File is a compiled policy file.
type File struct {
	*policy.Policy
	config.Settings
	Tests []Test
	// Warnings describe settings that are valid but probably unintended.
	Warnings yamlfile.Problems
	// Paths lists the policy file and its lookup files.
	Paths []string
}

// An Option configures compilation.
type Option func(*compiler)

// Set replaces the value of field, a dotted path such as "store.url", as a flag does.
// Several values form a list. origin identifies the value in error messages.
func Set(origin, field string, values ...string) Option {
	return func(c *compiler) {
		c.file.Set(origin, strings.Split(field, "."), values...)
		if strings.HasPrefix(field, "limits.") { // other fields may differ between nodes
			fmt.Fprintln(c.hash, field, values)
		}
	}
}

// WithEnv replaces os.LookupEnv for the expansion of ${VAR}.
func WithEnv(lookupEnv func(name string) (string, bool)) Option {
	return func(c *compiler) { c.file.LookupEnv = lookupEnv }
}

// WithStoreCheck validates store.url with validateURL, whose error is listed with the
// file's other problems.
func WithStoreCheck(validateURL func(url string) error) Option {
	return func(c *compiler) { c.options.ValidateStoreURL = validateURL }
}

// Load reads and compiles the policy file at path. If the file is readable but
// invalid, the error is a [yamlfile.Problems].
func Load(path string, opts ...Option) (*File, error) {
	data, err := yamlfile.Read(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	file, err := Parse(path, data, opts...)
	if err == nil {
		file.Path, file.Paths = path, slices.Insert(file.Paths, 0, path)
	}
	return file, err
}

// Parse is like [Load] for the content data. Relative paths are resolved against the
// directory of name.
func Parse(name string, data []byte, opts ...Option) (*File, error) {
	file, err := yamlfile.Parse(name, data, maxFileBytes)
	if err != nil {
		return nil, err
	}
	c := newCompiler(file, filepath.Dir(name), opts)
	c.hash.Write(data)
	return c.compileFile()
}

// New compiles a policy that consists only of the [Set] options in opts.
func New(opts ...Option) (*File, error) {
	return newCompiler(yamlfile.New("policy"), ".", opts).compileFile()
}

// A compiler is the state of one compilation.
type compiler struct {
	file       *yamlfile.File
	rootFields yamlfile.Fields
	options    config.ParseOptions
	hash       hash.Hash // hashes the Set options, the file and the lookup files, in that order
	builder    *policy.Builder
	result     *File

	declarations map[string]yamlfile.Entry // entries of "attributes", by name
	// resolving has the declared attributes that are being compiled, to detect cycles.
	resolving         map[string]bool
	lookupResults     map[*policy.Attribute]lookupResults
	lookupTables      map[*policy.Attribute]*lookupTable
	paramReferences   []paramReference
	hasInvalidPattern bool

	limits       []*limitState
	limitNodes   map[string]yamlfile.Node // keyed by limit name
	currentLimit *limitState              // nil outside compileLimit
}

// newCompiler applies opts and compiles the settings, which the builder depends on.
func newCompiler(file *yamlfile.File, baseDirectory string, opts []Option) *compiler {
	file.LookupEnv, file.Hints = os.LookupEnv, unknownFieldHints
	c := &compiler{
		file: file, options: config.ParseOptions{BaseDirectory: baseDirectory}, hash: sha256.New(), result: new(File),
		declarations:  make(map[string]yamlfile.Entry),
		resolving:     make(map[string]bool),
		lookupResults: make(map[*policy.Attribute]lookupResults),
		lookupTables:  make(map[*policy.Attribute]*lookupTable),
		limitNodes:    make(map[string]yamlfile.Node),
	}
	for _, opt := range opts {
		opt(c)
	}
	c.rootFields = file.Root().Fields(rootFieldNames...)
	c.compileSettings(c.rootFields)
	return c
}

// rootFieldNames includes the fields that [config.Parse] reads.
var rootFieldNames = []string{
	"upstream", "route", "routes", "limits", "attributes", "tests", "request_headers",
	"listen", "admin_listen", "decision_listen", "rls_listen", "store", "trusted_proxies", "ipv6_prefix", "jwt",
	"response_headers", "max_body_size", "max_waiters", "tls", "upstream_ca_file", "max_connections", "access_log", "timeouts",
	"decision_tls", "rls_tls", "envoy", "client_ip_header", "proxy_protocol", "cors", "usage_path",
}

// unknownFieldHints covers field names from other tools, and fields at the wrong level.
var unknownFieldHints = map[string]string{
	"rate":     `a rate belongs to a limit, under "limits" or a route's "rate_limit"`,
	"burst":    `did you mean "capacity"?`,
	"status":   `use "status_code" under "on_exceeded" for a refusal, or "status" under "count" to select responses`,
	"redis":    `write "store: {url: redis://...}"`,
	"window":   `the period is part of the rate, as in "rate: 100/min"`,
	"period":   `the period is part of the rate, as in "rate: 100/min"`,
	"path":     `a limit's path goes under "when"`,
	"method":   `a limit's method goes under "when"`,
	"ban":      `it goes under "on_exceeded"`,
	"adaptive": `write "concurrent: adaptive" in a limit`,
	"priority": `it goes under a limit's "queue"`,
	"fair_by":  `it goes under a limit's "queue"`,
	"delay":    `it goes under "on_exceeded"`,
}

func (c *compiler) compileSettings(fields yamlfile.Fields) {
	settings, jwt := config.Parse(fields, c.options)
	trustedProxies := config.ReadNetworks(fields["trusted_proxies"].Items())
	c.builder = policy.NewBuilder(int(fields["ipv6_prefix"].Int(1, 128, 64)), config.ReadByteSize(fields["max_body_size"], 64<<20))

	p := c.builder.Policy()
	c.result.Policy, c.result.Settings = p, settings
	p.JWT, p.TrustedProxies = jwt, trustedProxies
	p.StoreFailsClosed = settings.Store.OnFailure == weir.FailClosed
	p.ClientIPHeader, p.CORSOrigins = compileClientIPHeader(fields["client_ip_header"]), config.ReadCORSOrigins(fields["cors"])
	if settings.Proxy.ProxyProtocol && len(trustedProxies) == 0 {
		fields["proxy_protocol"].Errorf("a PROXY header is accepted only from trusted_proxies, and there are none; add the load balancer's addresses")
	}
	p.MaxWaiters = int(fields["max_waiters"].Int(1, 1e7, 5000))
	headerFields := fields["response_headers"].Fields("x_ratelimit", "ietf")
	p.XRateLimit, p.IETFRateLimit = headerFields["x_ratelimit"].Bool(true), headerFields["ietf"].Bool(true)
	if jwt == nil {
		return
	}
	tokenAttribute := c.resolveAttribute("headers.Authorization", fields["jwt"])
	if n := config.FindTokenSource(fields); n.Present() {
		if tokenAttribute = c.compileAttribute(n); !slices.Contains([]string{"headers", "cookies", "query"}, tokenAttribute.Namespace()) {
			n.ReportInvalid("cannot contain a token; use headers.NAME, cookies.NAME or query.NAME")
		}
	}
	c.builder.SetTokenAttribute(tokenAttribute)
}

// reservedHeaders control HTTP framing, routing or the connection.
var reservedHeaders = []string{"Host", "Content-Length", "Connection", "Keep-Alive", "Te", "Transfer-Encoding", "Upgrade"}

func compileClientIPHeader(n yamlfile.Node) string {
	name := http.CanonicalHeaderKey(n.NonEmptyString())
	switch {
	case !policy.IsHTTPToken(name):
		n.ReportInvalid("is not a header name; write one such as X-Forwarded-For, Forwarded or CF-Connecting-IP")
	case slices.Contains(reservedHeaders, name):
		n.ReportInvalid("cannot contain a client address; use a header such as X-Forwarded-For, Forwarded or CF-Connecting-IP")
	}
	return name
}

func (c *compiler) compileFile() (*File, error) {
	c.declareAttributes(c.rootFields["attributes"])
	c.builder.SetRequestHeaders(c.compileRequestHeaders(c.rootFields["request_headers"]))
	c.compileRoutes(c.rootFields)
	for _, entry := range c.rootFields["limits"].Entries() {
		c.compileLimit(entry.Name, entry.Key, entry.Value, nil)
	}
	c.compileUsagePath(c.rootFields["usage_path"])
	c.validateParamReferences()
	c.compileTests(c.rootFields["tests"])
	if problems := c.file.Problems(); len(problems) > 0 {
		return nil, problems
	}
	c.result.Hash = fmt.Sprintf("%x", c.hash.Sum(nil)[:6])
	c.result.Policy = c.builder.Build()
	c.collectWarnings()
	return c.result, nil
}
