// Package upstream connects to the servers behind a proxy. It dials them, pools their
// HTTP/1.1 connections, tracks their health and balances requests across them.
//
// A [Balancer] fails over only if no byte of the request was sent, and ejection never
// leaves it without a target. A pooled [Conn] is probed before it carries a request that
// cannot be retried. No connection is reused beyond its maximum age. Selecting a target
// and reusing a connection do not allocate.
package upstream

import (
	"cmp"
	"log/slog"
	"net"
	"net/url"
)

// An Origin identifies a server by its scheme (http, https or h2c) and its host:port.
// A Unix socket has the scheme http, and a synthetic Addr that a [Dialer] resolves.
type Origin struct{ Scheme, Addr string }

// NewOrigin returns the origin of serverURL, with the scheme's default port if it has none.
// The URL of a Unix socket has its path in Opaque.
func NewOrigin(serverURL *url.URL) Origin {
	if serverURL.Scheme == "unix" {
		return Origin{"http", encodeUnixAddr(serverURL.Opaque)}
	}
	defaultPort := "80"
	if serverURL.Scheme == "https" {
		defaultPort = "443"
	}
	return Origin{serverURL.Scheme, net.JoinHostPort(serverURL.Hostname(), cmp.Or(serverURL.Port(), defaultPort))}
}

// A Server holds the connection pool and health of one origin. It is safe for
// concurrent use, and may be shared by several balancers.
type Server struct {
	Origin
	Name string // for logs: host:port, or unix: and the socket's path
	pool
	health
	dialer *Dialer
	log    *slog.Logger
}

// NewServer returns a Server that has an empty pool, and logs its ejections to log.
func NewServer(origin Origin, dialer *Dialer, log *slog.Logger) *Server {
	name := origin.Addr
	if path, ok := decodeUnixAddr(origin.Addr); ok {
		name = "unix:" + path
	}
	return &Server{Origin: origin, Name: name, dialer: dialer, log: log}
}
