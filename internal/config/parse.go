package config

import (
	"cmp"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/weir/weir/internal/config/yamlfile"
)

// ParseOptions are the parameters of [Parse].
type ParseOptions struct {
	// BaseDirectory is the directory against which relative file paths are resolved.
	BaseDirectory string
	// ValidateStoreURL, if not nil, is called with store.url. Its error is recorded
	// as a problem with that field.
	ValidateStoreURL func(url string) error
}

// Parse reads the server settings from the top-level fields of a policy file. The JWT
// is nil if there is no "jwt" section. Invalid values are recorded as problems of the
// file, which the caller must check before it uses the results.
func Parse(fields yamlfile.Fields, options ParseOptions) (Settings, *JWT) {
	return Settings{
		Listeners: parseListeners(fields, options.BaseDirectory),
		Envoy:     parseEnvoy(fields["envoy"], options.BaseDirectory),
		Store:     parseStore(fields["store"], options),
		Proxy:     parseProxy(fields, options.BaseDirectory),
	}, parseJWT(fields["jwt"])
}

var jwtFields = []string{"jwks_url", "secret", "issuer", "audience", "from"}

// FindTokenSource returns the node of jwt.from, given the top-level fields. Parse
// does not read it, because it refers to a policy attribute.
func FindTokenSource(fields yamlfile.Fields) yamlfile.Node {
	return fields["jwt"].Fields(jwtFields...)["from"]
}

func parseListeners(fields yamlfile.Fields, baseDirectory string) Listeners {
	return Listeners{
		Proxy:       cmp.Or(parseListenAddress(fields["listen"]), ":8080"),
		Admin:       cmp.Or(parseListenAddress(fields["admin_listen"]), "127.0.0.1:8089"),
		Decision:    parseListenAddress(fields["decision_listen"]),
		RLS:         parseListenAddress(fields["rls_listen"]),
		DecisionTLS: parseCertificate(fields["decision_tls"], baseDirectory),
		RLSTLS:      parseCertificate(fields["rls_tls"], baseDirectory),
	}
}

func parseEnvoy(n yamlfile.Node, baseDirectory string) Envoy {
	fields := n.Fields("config", "all_or_nothing", "merge_domains", "shadow_mode", "response_headers")
	return Envoy{
		Config:          ReadFilePath(RequireField(n, fields, "config", "ratelimit/config"), baseDirectory),
		AllOrNothing:    fields["all_or_nothing"].Bool(false),
		MergeDomains:    fields["merge_domains"].Bool(false),
		ShadowMode:      fields["shadow_mode"].Bool(false),
		ResponseHeaders: fields["response_headers"].Bool(false),
	}
}

func parseStore(n yamlfile.Node, options ParseOptions) Store {
	fields := n.Fields("url", "timeout", "on_failure", "prefix", "clock", "max_keys", "max_queue", "password_file", "file")
	settings := Store{
		URL:            strings.TrimSpace(fields["url"].Text()),
		Timeout:        ReadDuration(fields["timeout"], time.Millisecond, time.Minute, 0),
		OnFailure:      ReadFailurePolicy(fields["on_failure"]),
		Prefix:         fields["prefix"].NonEmptyString(),
		UseCallerClock: fields["clock"].ChoiceIndex("redis", "caller") == 1,
		MaxKeys:        int(fields["max_keys"].Int(1, 1e9, 0)),
		MaxQueue:       int(fields["max_queue"].Int(1, 1e7, 0)),
		PasswordFile:   ReadFilePath(fields["password_file"], options.BaseDirectory),
		DisableFile:    fields["file"].Text() == "off",
	}
	if !settings.DisableFile {
		settings.File = ReadFilePath(fields["file"], options.BaseDirectory)
	}
	if settings.URL == "" {
		fields["url"].Errorf("the store's URL is empty; give a Redis URL, or leave it out to keep limits in each node's memory")
	} else if options.ValidateStoreURL != nil {
		if err := options.ValidateStoreURL(settings.URL); err != nil {
			fields["url"].Errorf("%v", err)
		}
	}
	if strings.ContainsAny(settings.Prefix, "{}") {
		fields["prefix"].ReportInvalid("has a brace, which Redis Cluster would parse as a hash tag; remove it")
	}
	return settings
}

func parseProxy(fields yamlfile.Fields, baseDirectory string) Proxy {
	timeouts := fields["timeouts"].Fields("header", "idle", "connect", "response", "shutdown_delay", "drain")
	readTimeout := func(name string, fallback time.Duration) time.Duration {
		return ReadDuration(timeouts[name], time.Millisecond, Day, fallback)
	}
	proxy := Proxy{
		UpstreamCAFile:  ReadFilePath(fields["upstream_ca_file"], baseDirectory),
		MaxConnections:  int(fields["max_connections"].Int(1, 1e7, 10_000)),
		ProxyProtocol:   fields["proxy_protocol"].Bool(false),
		AccessLog:       fields["access_log"].Bool(false),
		HeaderTimeout:   readTimeout("header", 10*time.Second),
		IdleTimeout:     readTimeout("idle", 75*time.Second),
		ConnectTimeout:  readTimeout("connect", 5*time.Second),
		ResponseTimeout: readTimeout("response", 5*time.Minute),
		ShutdownDelay:   ReadDuration(timeouts["shutdown_delay"], 0, time.Hour, 0),
		DrainTimeout:    readTimeout("drain", 25*time.Second),
	}
	certificate := parseCertificate(fields["tls"], baseDirectory)
	proxy.CertFile, proxy.KeyFile = certificate.CertFile, certificate.KeyFile
	return proxy
}

func parseCertificate(n yamlfile.Node, baseDirectory string) Certificate {
	fields := n.Fields("cert_file", "key_file")
	return Certificate{
		CertFile: ReadFilePath(RequireField(n, fields, "cert_file", "tls.crt"), baseDirectory),
		KeyFile:  ReadFilePath(RequireField(n, fields, "key_file", "tls.key"), baseDirectory),
	}
}

func parseJWT(n yamlfile.Node) *JWT {
	if !n.Present() {
		return nil
	}
	const minSecretBytes = 32 // RFC 7518, section 3.2
	fields := n.Fields(jwtFields...)
	jwt := &JWT{JWKSURL: fields["jwks_url"].NonEmptyString(), Secret: fields["secret"].Text(), Issuer: fields["issuer"].NonEmptyString()}
	for _, audience := range fields["audience"].NonEmptyItems() {
		jwt.Audiences = append(jwt.Audiences, audience.NonEmptyString())
	}
	if fields["jwks_url"].Present() == fields["secret"].Present() {
		n.Errorf("give either jwks_url, for tokens signed with public keys, or secret, for HMAC")
	}
	if u, err := url.Parse(jwt.JWKSURL); err != nil || u.Host == "" || u.Scheme != "https" && u.Scheme != "http" {
		fields["jwks_url"].ReportInvalid("is not an https:// URL")
	}
	if len(jwt.Secret) < minSecretBytes {
		fields["secret"].Errorf("the secret is too short to be safe; use at least %d bytes", minSecretBytes)
	}
	return jwt
}

func parseListenAddress(n yamlfile.Node) string {
	address := n.NonEmptyString()
	if IsPort(address) {
		return ":" + address
	}
	if _, port, _ := net.SplitHostPort(address); !IsPort(port) {
		n.ReportInvalid("is not an address to listen on; write host:port, or :port for every interface")
	}
	return address
}
