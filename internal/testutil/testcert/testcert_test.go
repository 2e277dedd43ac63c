package testcert

import (
	"crypto/tls"
	"errors"
	"net"
	"testing"
)

func TestClientTrustsOnlyItsOwnCA(t *testing.T) {
	set := New(t)
	for _, name := range []string{"localhost", "127.0.0.1"} {
		if err := runHandshake(t, set, set, name); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	if runHandshake(t, set, New(t), "localhost") == nil {
		t.Error("a client trusted another authority's server")
	}
}

func runHandshake(t *testing.T, server, client *Set, name string) error {
	t.Helper()
	serverConfig, clientConfig := server.ServerConfig(), client.ClientConfig()
	serverConfig.ClientAuth = tls.RequireAndVerifyClientCert
	clientConfig.ServerName = name

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer listener.Close()
	clientConn, err := net.Dial("tcp", listener.Addr().String())
	requireNoError(t, err)
	defer clientConn.Close()
	serverConn, err := listener.Accept()
	requireNoError(t, err)
	defer serverConn.Close()

	serverErr := make(chan error)
	go func() { serverErr <- tls.Server(serverConn, serverConfig).Handshake() }()
	return errors.Join(tls.Client(clientConn, clientConfig).Handshake(), <-serverErr)
}
