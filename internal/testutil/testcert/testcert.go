// Package testcert generates temporary TLS certificates for tests. They are valid for
// 24 hours, and their files are removed when the test ends.
package testcert

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Set is a private certificate authority and two certificates that it signed.
type Set struct {
	// CAFile is the path of the authority's certificate, in PEM.
	CAFile string
	// Server is valid for localhost, 127.0.0.1 and ::1. It is also valid as a client
	// certificate, which Redis nodes use to authenticate to each other.
	Server Pair
	// Client is valid for client authentication only.
	Client Pair

	roots *x509.CertPool
}

// Pair is a certificate and its private key, as paths of PEM files.
type Pair struct {
	CertFile string
	KeyFile  string

	certificate tls.Certificate
}

// New writes a Set into a directory that is removed when the test ends. Each Set
// has its own certificate authority.
func New(tb testing.TB) *Set {
	tb.Helper()
	ca := issueCertificate(tb, nil, &x509.Certificate{
		Subject:               pkix.Name{CommonName: "Weir test CA"},
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign,
	})
	roots := x509.NewCertPool()
	roots.AddCert(ca.certificate.Leaf)
	return &Set{
		CAFile: ca.CertFile,
		Server: issueCertificate(tb, &ca, &x509.Certificate{
			Subject:     pkix.Name{CommonName: "localhost"},
			DNSNames:    []string{"localhost"},
			IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback},
			KeyUsage:    x509.KeyUsageDigitalSignature,
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}),
		Client: issueCertificate(tb, &ca, &x509.Certificate{
			Subject:     pkix.Name{CommonName: "client"},
			KeyUsage:    x509.KeyUsageDigitalSignature,
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		}),
		roots: roots,
	}
}

// ClientConfig trusts the authority and presents the client certificate.
func (s *Set) ClientConfig() *tls.Config {
	return &tls.Config{RootCAs: s.roots, Certificates: []tls.Certificate{s.Client.certificate}}
}

// ServerConfig presents the server certificate. Set its ClientAuth to require a client
// certificate from the same authority.
func (s *Set) ServerConfig() *tls.Config {
	return &tls.Config{ClientCAs: s.roots, Certificates: []tls.Certificate{s.Server.certificate}}
}

// issueCertificate signs template with ca, or self-signs it if ca is nil.
func issueCertificate(tb testing.TB, ca *Pair, template *x509.Certificate) Pair {
	tb.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	requireNoError(tb, err)
	parent, signer := template, any(key)
	if ca != nil {
		parent, signer = ca.certificate.Leaf, ca.certificate.PrivateKey
	}
	now := time.Now()
	template.NotBefore, template.NotAfter = now.Add(-time.Hour), now.Add(24*time.Hour)
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	requireNoError(tb, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	requireNoError(tb, err)

	dir := tb.TempDir()
	pair := Pair{CertFile: filepath.Join(dir, "cert.pem"), KeyFile: filepath.Join(dir, "key.pem")}
	requireNoError(tb, writePEM(pair.CertFile, "CERTIFICATE", certDER))
	requireNoError(tb, writePEM(pair.KeyFile, "PRIVATE KEY", keyDER))
	pair.certificate, err = tls.LoadX509KeyPair(pair.CertFile, pair.KeyFile)
	requireNoError(tb, err)
	return pair
}

func writePEM(path, blockType string, der []byte) error {
	return os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: blockType, Bytes: der}), 0o600)
}

func requireNoError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatalf("testcert: %v", err)
	}
}
