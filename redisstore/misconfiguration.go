package redisstore

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"time"
)

// diagnoseStartupError returns err with a hint if err results from a misconfiguration,
// and nil if it may be transient.
func (s *Store) diagnoseStartupError(err error) error {
	var hint string
	switch {
	case err == nil, isTransient(err), isOutOfMemory(err), isNetworkOp(err, "dial"):
	case errors.Is(err, errPasswordUnavailable), s.opts.Password != nil && isAuthError(err): // a rotation may be in progress
	case isErrorReply(err):
		hint = getReplyHint(err)
	case isCertificateError(err):
		hint = "set ca_file in the URL to the server's CA certificate, or server_name to the name in its certificate"
	default:
		hint = s.getTransportHint()
	}
	if hint == "" {
		return nil
	}
	return fmt.Errorf("cannot use Redis: %w: %s", err, hint)
}

func getReplyHint(err error) string {
	switch {
	case isAuthError(err):
		return "check the user and password in the URL, and sentinel_password if it names sentinels"
	case errorContainsAny(err, "NOPERM", "ACL", "user executing the script"):
		return "the user needs the permissions in docs/redis.md"
	case errorContainsAny(err, "MOVED "):
		return "the server is a Cluster node whose slot map cannot be read; the user needs the permissions in docs/redis.md"
	case errorContainsAny(err, "No such master", "SENTINEL", "EVALSHA", "cluster support disabled"):
		return "the URL must name one server, nodes of a Cluster, or sentinels and a master_set that they monitor"
	}
	return "check the URL and, if this Redis forbids TIME in scripts, use the caller's clock"
}

// getTransportHint tests whether the first server uses TLS, without sending credentials.
// A TLS mismatch is otherwise a connection reset or a timeout, like an outage.
func (s *Store) getTransportHint() string {
	if s.clientOption.TLSConfig == nil {
		if _, err := s.readFirstByte(&tls.Config{RootCAs: x509.NewCertPool()}, ""); isCertificateError(err) || isTLSAlert(err) {
			return "the server requires TLS; use rediss://"
		}
		return ""
	}
	if firstByte, _ := s.readFirstByte(nil, "PING\r\n"); firstByte == '+' || firstByte == '-' {
		return "the server does not use TLS; use redis://"
	}
	// In TLS 1.3 a client certificate is rejected after the handshake, and a write can mask the alert.
	if _, err := s.readFirstByte(s.clientOption.TLSConfig, ""); isTLSAlert(err) {
		return "the server rejected the TLS handshake; check cert_file and key_file in the URL"
	}
	return ""
}

// readFirstByte sends command to the first server and returns the first byte of the reply.
func (s *Store) readFirstByte(config *tls.Config, command string) (byte, error) {
	conn, err := s.clientOption.DialCtxFn(s.closing, s.clientOption.InitAddress[0], &s.clientOption.Dialer, config)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(s.clientOption.Dialer.Timeout)) // the read reports any failure
	_, _ = io.WriteString(conn, command)
	var firstByte [1]byte
	_, err = conn.Read(firstByte[:])
	return firstByte[0], err
}

func isCertificateError(err error) bool {
	_, ok := errors.AsType[*tls.CertificateVerificationError](err)
	return ok
}

func isTLSAlert(err error) bool { return isNetworkOp(err, "remote error") }
