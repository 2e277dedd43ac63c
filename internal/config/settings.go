// Package config defines the server settings of a policy file (listeners, TLS, timeouts,
// store, Envoy compatibility and JWT) and parses them from YAML fields. It applies
// defaults and validates values, but opens no file or connection, and depends on
// neither package policy nor its compiler.
package config

import (
	"time"

	"github.com/weir/weir"
)

// Settings are the parts of a policy file that configure a server, not its limits.
type Settings struct {
	Listeners Listeners
	Store     Store
	Proxy     Proxy
	Envoy     Envoy
}

// Listeners are the addresses that "weir serve" listens on. Decision and RLS are
// empty if the file does not configure them.
type Listeners struct {
	Proxy, Admin, Decision, RLS string
	DecisionTLS, RLSTLS         Certificate
}

// A Certificate has the PEM file paths of a TLS listener. It is zero for a cleartext listener.
type Certificate struct{ CertFile, KeyFile string }

// Envoy has the settings of the envoyproxy/ratelimit compatibility mode.
type Envoy struct {
	// Config is the YAML file or directory of descriptors. If it is empty, RLS requests are
	// evaluated against the policy's limits.
	Config string
	// AllOrNothing prevents a refused request from being charged to any of its descriptors.
	AllOrNothing bool
	// MergeDomains allows several files to define the same domain.
	MergeDomains bool
	// ShadowMode counts usage but admits every request.
	ShadowMode bool
	// ResponseHeaders adds RateLimit-Limit, -Remaining and -Reset.
	ResponseHeaders bool
}

// Store configures the usage store. A zero field selects the store's default.
type Store struct {
	// URL is a Redis URL. If it is empty, usage is stored in memory.
	URL            string
	Timeout        time.Duration
	OnFailure      weir.FailurePolicy
	Prefix         string
	UseCallerClock bool
	// MaxKeys is the maximum number of keys in memory. MaxQueue is the maximum number of
	// decisions queued for Redis.
	MaxKeys, MaxQueue int
	// PasswordFile is the path of the Redis password, which overrides the password in URL.
	PasswordFile string
	// File is the path of the state file. DisableFile is set by "file: off".
	File        string
	DisableFile bool
}

// JWT configures token verification. Exactly one of JWKSURL and Secret is set.
type JWT struct {
	JWKSURL, Secret string
	Issuer          string
	// Audiences, if not empty, must contain one of the token's "aud" values.
	Audiences []string
}

// Proxy holds the settings of the gateway's listener and its connections.
type Proxy struct {
	// CertFile and KeyFile, if set, enable TLS on the listener.
	CertFile, KeyFile string
	// UpstreamCAFile adds a private CA to the trusted roots for HTTPS upstreams.
	UpstreamCAFile string
	// MaxConnections is the maximum number of open client connections.
	MaxConnections int
	// ProxyProtocol accepts a PROXY protocol header from trusted proxies.
	ProxyProtocol bool
	// AccessLog writes one JSON line per request to standard output.
	AccessLog bool

	// HeaderTimeout is the time a client has to send a request's headers.
	HeaderTimeout time.Duration
	// IdleTimeout is the maximum client inactivity, between requests or while a body is
	// sent or received.
	IdleTimeout time.Duration
	// ConnectTimeout is the time allowed to connect to an upstream.
	ConnectTimeout time.Duration
	// ResponseTimeout is the maximum time from the end of the request to the start of the
	// upstream's response.
	ResponseTimeout time.Duration
	// ShutdownDelay is how long the gateway continues to accept connections after SIGTERM.
	ShutdownDelay time.Duration
	// DrainTimeout is the maximum wait for in-flight requests after ShutdownDelay.
	DrainTimeout time.Duration
}
