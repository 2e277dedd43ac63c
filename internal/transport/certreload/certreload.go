// Package certreload provides a TLS server certificate that is reloaded when its files
// change. If a reload fails, the last valid certificate stays in use.
package certreload

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"os"
	"sync"
)

// reloader holds a key pair, and stats its files on every handshake. That costs little
// relative to the handshake, and detects a rewrite, a rename and a replaced symlink.
type reloader struct {
	certFile, keyFile string
	log               *slog.Logger

	mu                sync.Mutex
	keyPair           *tls.Certificate
	certInfo, keyInfo os.FileInfo // as of the last load attempt
	// loadFailed makes every handshake retry the load, because chown or chmod can make a
	// file readable without changing its identity, size or modification time.
	loadFailed bool
}

// NewTLSConfig returns a server configuration that serves the key pair in certFile and
// keyFile, and offers protocols by ALPN. It fails if the initial load fails.
func NewTLSConfig(certFile, keyFile string, log *slog.Logger, protocols ...string) (*tls.Config, error) {
	r := &reloader{certFile: certFile, keyFile: keyFile, log: log}
	r.detectChange()
	if err := r.loadKeyPair(); err != nil {
		return nil, fmt.Errorf("cert_file %s with key_file %s: %w", certFile, keyFile, err)
	}
	return &tls.Config{GetCertificate: r.getCertificate, NextProtos: protocols}, nil
}

func (r *reloader) getCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	changed := r.detectChange()
	if !changed && !r.loadFailed {
		return r.keyPair, nil
	}
	err := r.loadKeyPair()
	if r.loadFailed = err != nil; !r.loadFailed {
		r.log.Info("reloaded the TLS certificate", "file", r.certFile)
	} else if changed {
		r.log.Warn("cannot reload the TLS certificate; keeping the previous certificate", "file", r.certFile, "error", err)
	}
	return r.keyPair, nil
}

func (r *reloader) loadKeyPair() error {
	keyPair, err := tls.LoadX509KeyPair(r.certFile, r.keyFile)
	if err == nil {
		r.keyPair = &keyPair
	}
	return err
}

// detectChange reports whether certFile or keyFile has changed since the previous call.
func (r *reloader) detectChange() bool {
	certInfo, _ := os.Stat(r.certFile) // nil for a missing file; loadKeyPair reports the error
	keyInfo, _ := os.Stat(r.keyFile)
	unchanged := isSameVersion(certInfo, r.certInfo) && isSameVersion(keyInfo, r.keyInfo)
	r.certInfo, r.keyInfo = certInfo, keyInfo
	return !unchanged
}

func isSameVersion(a, b os.FileInfo) bool {
	if a == nil || b == nil {
		return a == b
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}
