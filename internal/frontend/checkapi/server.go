// Package checkapi serves the decision listener, which proxies and applications call to
// check whether a request is allowed. docs/openapi.yaml specifies the API.
//
// A check that fails validation charges nothing. Parsed strings alias the request
// buffer and are valid only until the handler returns.
package checkapi

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/transport/bearer"
	"github.com/weir/weir/internal/transport/rawconn"
	"github.com/weir/weir/internal/zerocopy"
)

const (
	maxBodySize = 1 << 20
	// A body of up to maxDrainedBodySize bytes is read completely before the 413 is sent,
	// because some clients read the response only after they finish writing.
	maxDrainedBodySize = 4 * maxBodySize
	// maxHeaderSize is large enough for the client headers that a proxy forwards.
	maxHeaderSize = 64 << 10

	// tokenHeader carries the decision token when Authorization belongs to the proxied client.
	tokenHeader = "X-Weir-Token"
)

var bodyTooLargeReason = fmt.Sprintf("the body is larger than %d bytes", maxBodySize)

// Options configure a [Server]. Engine, RLS and Log are required.
type Options struct {
	Engine *engine.Engine
	// Settings supplies the timeouts and MaxConnections.
	Settings config.Proxy
	// RLS handles /json. If response is nil, reason is the error message.
	RLS func(ctx context.Context, body []byte) (status int, response []byte, reason string)
	// Token, if set, is required on every path except /healthcheck.
	Token string
	TLS   *tls.Config
	Log   *slog.Logger
}

// A Server serves the decision API over HTTP/1.1.
type Server struct {
	opts       Options
	httpServer *fasthttp.Server
	draining   atomic.Bool
	// decisionCtx is the context of all decisions. fasthttp's context is canceled when
	// shutdown starts, which would abort the decisions in flight.
	decisionCtx     context.Context
	cancelDecisions context.CancelFunc
}

// New returns a server that uses the timeouts in opts.Settings.
func New(opts Options) *Server {
	s := &Server{opts: opts}
	s.decisionCtx, s.cancelDecisions = context.WithCancel(context.Background())
	settings := opts.Settings
	s.httpServer = &fasthttp.Server{
		Handler:                      s.routeRequest,
		ErrorHandler:                 handleReadError,
		Logger:                       slog.NewLogLogger(opts.Log.Handler(), slog.LevelDebug),
		Concurrency:                  settings.MaxConnections,
		ReadTimeout:                  settings.HeaderTimeout,
		WriteTimeout:                 settings.IdleTimeout,
		IdleTimeout:                  settings.IdleTimeout,
		ReadBufferSize:               maxHeaderSize,
		MaxRequestBodySize:           maxDrainedBodySize,
		DisablePreParseMultipartForm: true,
		NoDefaultServerHeader:        true,
		NoDefaultContentType:         true,
		SecureErrorLogMessage:        true,
		LazyRequestTime:              true,
		CloseOnShutdown:              true,
	}
	return s
}

// Serve accepts connections on l until Shutdown.
func (s *Server) Serve(l net.Listener) error {
	defer context.AfterFunc(s.decisionCtx, func() { _ = l.Close() })() // Shutdown may have been called before Serve
	listener := rawconn.WrapListener(l)
	if s.opts.TLS != nil {
		listener = tls.NewListener(listener, s.opts.TLS)
	}
	return s.httpServer.Serve(trailerScanningListener{listener})
}

// StartDrain makes /healthcheck fail. Other requests are still served.
func (s *Server) StartDrain() { s.draining.Store(true) }

// Shutdown waits for the requests in flight, and cancels them if ctx is done first.
func (s *Server) Shutdown(ctx context.Context) error {
	defer s.cancelDecisions()
	return s.httpServer.ShutdownWithContext(ctx)
}

func (s *Server) routeRequest(c *fasthttp.RequestCtx) {
	if hasAmbiguousFraming(c) {
		c.SetConnectionClose()
		writeError(c, http.StatusBadRequest, "the request's framing is ambiguous; end each line with CRLF, and send Content-Length or Transfer-Encoding, not both")
		return
	}
	if !normalizeRequest(&c.Request.Header) {
		writeError(c, http.StatusBadRequest, "the request is not valid HTTP/1.1")
		c.SetConnectionClose()
		return
	}
	path := zerocopy.String(c.Path())
	var postHandler func(*fasthttp.RequestCtx)
	switch path {
	case "/v1/check":
		postHandler = s.handleCheck
	case "/v1/settle":
		postHandler = s.handleSettle
	case "/v1/renew":
		postHandler = s.handleRenew
	case "/json":
		postHandler = s.handleRateLimitJSON
	case "/v1/forward-auth", "/v1/auth-request":
	case "/healthcheck":
		s.handleHealthcheck(c)
		return
	default:
		writeError(c, http.StatusNotFound, "use /v1/check, /v1/settle, /v1/renew, /v1/forward-auth, /v1/auth-request, /json or /healthcheck")
		return
	}
	switch {
	case !s.authorizeRequest(c):
		c.Response.Header.Set("WWW-Authenticate", "Bearer")
		writeError(c, http.StatusUnauthorized, "send the decision token as a bearer token, or in "+tokenHeader)
	case postHandler == nil:
		s.handleForwardAuth(c, path == "/v1/auth-request")
	case !c.IsPost():
		c.Response.Header.Set("Allow", http.MethodPost)
		writeError(c, http.StatusMethodNotAllowed, "use POST")
	case len(c.PostBody()) > maxBodySize:
		writeError(c, http.StatusRequestEntityTooLarge, bodyTooLargeReason)
	default:
		postHandler(c)
	}
}

// authorizeRequest reports whether the request has the decision token. It deletes the
// token's header so that no limit uses it as the client's credential.
func (s *Server) authorizeRequest(c *fasthttp.RequestCtx) bool {
	if s.opts.Token == "" {
		return true
	}
	name, token := tokenHeader, zerocopy.String(c.Request.Header.Peek(tokenHeader))
	if token == "" {
		name, token = "Authorization", bearer.ParseHeader(zerocopy.String(c.Request.Header.Peek("Authorization")))
	}
	defer c.Request.Header.Del(name)
	return bearer.Equal(token, s.opts.Token)
}

func (s *Server) handleHealthcheck(c *fasthttp.RequestCtx) {
	if s.draining.Load() {
		writeError(c, http.StatusInternalServerError, "the node is shutting down")
		return
	}
	c.SuccessString("text/plain; charset=utf-8", "OK")
}

func (s *Server) handleRateLimitJSON(c *fasthttp.RequestCtx) {
	if status, response, reason := s.opts.RLS(s.decisionCtx, c.PostBody()); response == nil {
		writeError(c, status, reason)
	} else {
		writeJSON(c, status, response)
	}
}

func handleReadError(c *fasthttp.RequestCtx, err error) {
	_, headersTooLarge := errors.AsType[*fasthttp.ErrSmallBuffer](err)
	switch netErr, _ := errors.AsType[net.Error](err); {
	case errors.Is(err, fasthttp.ErrBodyTooLarge):
		writeError(c, http.StatusRequestEntityTooLarge, bodyTooLargeReason)
	case headersTooLarge:
		writeError(c, http.StatusRequestHeaderFieldsTooLarge, fmt.Sprintf("the headers are larger than %d bytes", maxHeaderSize))
	case netErr != nil && netErr.Timeout():
		writeError(c, http.StatusRequestTimeout, "the request did not arrive within timeouts.header")
	default:
		writeError(c, http.StatusBadRequest, "the request is not valid HTTP/1.1")
	}
}

func writeJSON(c *fasthttp.RequestCtx, status int, body []byte) {
	c.SetStatusCode(status)
	c.SetContentType("application/json")
	c.SetBody(body)
}

// writeError sends an error body in the same format as the engine's.
func writeError(c *fasthttp.RequestCtx, status int, reason string) {
	if status == http.StatusServiceUnavailable {
		c.Response.Header.Set("Retry-After", "1")
		c.Response.Header.Set("retry-after-ms", "1000")
	}
	writeJSON(c, status, render.FormatErrorBody(status, reason))
}
