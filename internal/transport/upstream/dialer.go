package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/weir/weir/internal/transport/rawconn"
)

// A Dialer connects to upstream servers, for the pool and for net/http. Every dial
// error satisfies [IsUnreachable].
type Dialer struct {
	netDialer    net.Dialer
	rootCAs      *x509.CertPool // nil for the system roots
	sessionCache tls.ClientSessionCache
}

// NewDialer returns a Dialer whose connectTimeout includes the TLS handshake. It trusts
// the system roots and, unless caFile is empty, the PEM certificates in caFile.
func NewDialer(connectTimeout time.Duration, caFile string) (*Dialer, error) {
	d := &Dialer{netDialer: net.Dialer{Timeout: connectTimeout}, sessionCache: tls.NewLRUClientSessionCache(0)}
	if caFile == "" {
		return d, nil
	}
	pem, err := os.ReadFile(caFile)
	if err != nil {
		return nil, err
	}
	if d.rootCAs, err = x509.SystemCertPool(); err != nil {
		d.rootCAs = x509.NewCertPool()
	}
	if !d.rootCAs.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s contains no PEM certificate", caFile)
	}
	return d, nil
}

// DialTCP opens a cleartext connection to addr, which is an [Origin]'s Addr and so may
// denote a Unix socket.
func (d *Dialer) DialTCP(ctx context.Context, addr string) (net.Conn, error) {
	network := "tcp"
	if path, ok := decodeUnixAddr(addr); ok {
		network, addr = "unix", path
	}
	socket, err := d.netDialer.DialContext(ctx, network, addr)
	if err != nil {
		return nil, &Error{CauseConnect, err}
	}
	return rawconn.Wrap(socket), nil
}

// DialTLS opens a TLS connection to addr, and offers protocols by ALPN. It verifies the
// certificate against the host in addr, regardless of any request's Host field.
func (d *Dialer) DialTLS(ctx context.Context, addr string, protocols ...string) (*tls.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, d.netDialer.Timeout)
	defer cancel()
	socket, err := d.DialTCP(ctx, addr)
	if err != nil {
		return nil, err
	}
	serverName, _, _ := net.SplitHostPort(addr) // DialTCP has validated addr
	tlsConn := tls.Client(socket, &tls.Config{ServerName: serverName, RootCAs: d.rootCAs, NextProtos: protocols, ClientSessionCache: d.sessionCache})
	if err := tlsConn.HandshakeContext(ctx); err != nil {
		_ = socket.Close()
		return nil, &Error{CauseTLS, err}
	}
	return tlsConn, nil
}
