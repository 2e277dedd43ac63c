package server

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
)

// The listener names, used in log attributes and by [Server.Addr].
const (
	Proxy    = "proxy"
	Decision = "decision"
	RLS      = "rls"
	Admin    = "admin"
)

// A service handles the connections of one listener.
type service interface {
	// Serve returns after Shutdown is called, or on a fatal error.
	Serve(net.Listener) error
	// Shutdown waits for in-flight requests, and aborts them if ctx is done first.
	Shutdown(ctx context.Context) error
}

// A drainer is a service with its own health check, which must fail from the start of
// a shutdown.
type drainer interface{ StartDrain() }

type listener struct {
	name, address string
	flagName      string // the command-line flag that sets address
	service       service
	socket        net.Listener // nil until bound
}

func (s *Server) addListener(name, address, flagName string, svc service) {
	s.listeners = append(s.listeners, &listener{name: name, address: address, flagName: flagName, service: svc})
}

func (s *Server) bindListeners() (err error) {
	for _, l := range s.listeners {
		if l.socket, err = net.Listen("tcp", l.address); err != nil {
			return fmt.Errorf("cannot open the %s listener: %w; choose another address with %s", l.name, err, l.flagName)
		}
	}
	return nil
}

// Addr returns the bound host and port of the listener called name, or "" if there is
// no such listener.
func (s *Server) Addr(name string) string {
	for _, l := range s.listeners {
		if l.name == name {
			return l.socket.Addr().String()
		}
	}
	return ""
}

// serveConnections blocks until the service stops, and returns the cause. The error is
// relevant only before a shutdown.
func (l *listener) serveConnections() error {
	return fmt.Errorf("the %s listener stopped: %w", l.name, l.service.Serve(l.socket))
}

// newHTTPService returns a net/http server for handler, with the header and idle
// timeouts of the startup policy.
func (s *Server) newHTTPService(handler http.Handler) service {
	return httpServer{&http.Server{
		Handler:           handler,
		ReadHeaderTimeout: s.startupFile.Proxy.HeaderTimeout,
		IdleTimeout:       s.startupFile.Proxy.IdleTimeout,
		ErrorLog:          slog.NewLogLogger(s.throttle, slog.LevelWarn),
	}}
}

type httpServer struct{ *http.Server }

func (h httpServer) Shutdown(ctx context.Context) error {
	defer h.Close()
	return h.Server.Shutdown(ctx)
}
