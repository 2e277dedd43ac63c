package redisstore

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"
)

const (
	defaultDialTimeout = time.Second
	bufferSize         = 64 << 10
)

var (
	schemes       = []string{"redis", "rediss", "valkey", "valkeys", "unix"}
	tlsParameters = []string{"ca_file", "cert_file", "key_file", "server_name", "skip_verify"}
	parameters    = append([]string{
		"addr", "db", "master_set", "sentinel_username", "sentinel_password", "client_name", "dial_timeout", "protocol",
	}, tlsParameters...)
)

// CheckURL validates a URL for [New], without connecting.
func CheckURL(rawURL string) error {
	_, err := parseURL(rawURL)
	return err
}

// parseURL converts rawURL to client options. Its errors never quote rawURL, which
// may contain a password.
func parseURL(rawURL string) (rueidis.ClientOption, error) {
	var zero rueidis.ClientOption
	u, err := url.Parse(rawURL)
	if err != nil || !isWellFormed(u) {
		return zero, errors.New("the Redis URL is not of the form redis://[user:password@]host[:port][/db]; percent-encode any of @ / # ? % in passwords")
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return zero, errors.New("the Redis URL's parameters are not of the form name=value&name=value; percent-encode the values")
	}
	option, err := rueidis.ParseURL(rawURL)
	if err != nil {
		return zero, fmt.Errorf("the Redis URL: %w", err)
	}
	for name := range query {
		if !slices.Contains(parameters, name) {
			return zero, fmt.Errorf("the Redis URL has the unknown parameter %q; use %s", name, strings.Join(parameters, ", "))
		}
		if option.TLSConfig == nil && slices.Contains(tlsParameters, name) {
			return zero, fmt.Errorf("the Redis URL has %s but no TLS; use rediss://", name)
		}
	}
	if err := validateServers(&option, query); err != nil {
		return zero, fmt.Errorf("the Redis URL: %w", err)
	}
	if option.TLSConfig != nil {
		if err := configureTLS(option.TLSConfig, query); err != nil {
			return zero, fmt.Errorf("the Redis URL: %w", err)
		}
	}

	if option.DialCtxFn == nil { // DialCtxFn is set for a Unix socket
		option.DialCtxFn = dialTCP
	}
	option.DisableCache = true                                      // unused, and rejected by servers without RESP3
	option.DisableRetry = true                                      // the store handles failures
	option.PipelineMultiplex = -1                                   // one connection per server, since batching makes few calls
	option.DisableAutoPipelining, option.BlockingPoolSize = true, 1 // see client.Do
	option.ReadBufferEachConn, option.WriteBufferEachConn = bufferSize, bufferSize
	option.Dialer.Timeout = cmp.Or(option.Dialer.Timeout, defaultDialTimeout)
	option.Sentinel.Dialer, option.Sentinel.TLSConfig = option.Dialer, option.TLSConfig
	option.Sentinel.Username, option.Sentinel.Password = query.Get("sentinel_username"), query.Get("sentinel_password")
	return option, nil
}

// isWellFormed rejects an @ after the host. It indicates a password with an unescaped
// / or ?, which an error about the path or a parameter would quote.
func isWellFormed(u *url.URL) bool {
	if !slices.Contains(schemes, u.Scheme) || u.Fragment != "" || strings.Contains(u.RawQuery, "@") {
		return false
	}
	if u.Scheme == "unix" {
		return u.Path != "" && u.Host == ""
	}
	return u.Host != "" && !strings.Contains(u.Path, "@")
}

// validateServers rejects settings that would otherwise be reported as an outage.
func validateServers(option *rueidis.ClientOption, query url.Values) error {
	for _, address := range option.InitAddress {
		if _, port, err := net.SplitHostPort(address); err == nil && !strings.HasPrefix(address, "/") {
			if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
				return errors.New("a port is not a number from 1 to 65535")
			}
		}
	}
	switch {
	case option.Dialer.Timeout < 0:
		return errors.New("dial_timeout is negative")
	case option.Sentinel.MasterSet == "" && (query.Has("sentinel_username") || query.Has("sentinel_password")):
		return errors.New("sentinel_username and sentinel_password require master_set")
	}
	return nil
}

func configureTLS(config *tls.Config, query url.Values) error {
	// If ServerName is empty, each server is verified against its own address.
	// rueidis would verify all of them against the first address.
	config.ServerName = query.Get("server_name")
	if file := query.Get("ca_file"); file != "" {
		pem, err := os.ReadFile(file)
		if err != nil {
			return fmt.Errorf("ca_file: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return fmt.Errorf("ca_file: %s contains no PEM certificate", file)
		}
	}
	if !query.Has("cert_file") && !query.Has("key_file") {
		return nil
	}
	// The files are read at each handshake, so a renewed certificate needs no restart.
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		certificate, err := tls.LoadX509KeyPair(query.Get("cert_file"), query.Get("key_file"))
		return &certificate, err
	}
	if _, err := config.GetClientCertificate(nil); err != nil {
		return fmt.Errorf("cert_file and key_file: %w", err)
	}
	return nil
}
