package checkapi

import (
	"cmp"
	"net/http"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/httpadapter"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/zerocopy"
)

// ForwardAuth describes the forward-auth front end, which receives neither the request
// body nor the upstream response. It implements a delay by delaying its own response.
var ForwardAuth = policy.FrontEnd{Name: "forward-auth", Unsupported: policy.CapabilityBody | policy.CapabilityResponse}

// A subrequest is the client's request as described by a proxy's X-Forwarded-* headers.
// It has no peer address, so the client address comes from client_ip_header.
type subrequest struct {
	policy.StaticRequest
	header *fasthttp.RequestHeader
}

func (r *subrequest) AppendHeader(dst []string, name string) []string {
	if name == "Host" {
		return append(dst, r.Authority)
	}
	for _, line := range r.header.PeekAll(name) {
		dst = append(dst, zerocopy.String(line))
	}
	return dst
}

// handleForwardAuth responds with 200 or the refusal. If isNginx is set a refusal is 403,
// because nginx forwards only 401 and 403 and treats any other failure status as an error.
func (s *Server) handleForwardAuth(c *fasthttp.RequestCtx, isNginx bool) {
	h := &c.Request.Header
	r := &subrequest{header: h}
	r.HTTPMethod = cmp.Or(zerocopy.String(h.Peek("X-Forwarded-Method")), zerocopy.String(h.Method()))
	r.Authority = cmp.Or(zerocopy.String(h.Peek("X-Forwarded-Host")), zerocopy.String(h.Host()))
	if target := zerocopy.String(h.Peek("X-Forwarded-Uri")); !r.SetTarget(target) && target != "*" && s.opts.Engine.Policy().LimitsByPath() {
		const reason = "a limit depends on the path, and X-Forwarded-Uri is missing or invalid"
		s.opts.Log.Warn("cannot decide a forward-auth request", "error", reason)
		writeError(c, http.StatusBadRequest, reason)
		return
	}

	admission := s.opts.Engine.DecideInput(engine.WithoutCancelIfActive(s.decisionCtx), policy.Input{Request: r, FrontEnd: ForwardAuth})
	defer admission.Finish()
	if admission.Wait(s.decisionCtx); admission.Outcome() == engine.Abandoned {
		writeError(c, http.StatusServiceUnavailable, "the node is shutting down")
		return
	}
	admission.WriteHeadersNoCopy(responseHeader{&c.Response.Header})
	if admission.Status == 0 {
		for _, field := range admission.RequestHeaders() { // an empty value makes the proxy overwrite the client's copy
			c.Response.Header.Set(field.Name, field.Value)
		}
		return
	}
	// The subrequest's HTTP version is not the client's, and only HTTP/2 clients send application/grpc.
	request := httpadapter.LocalRequest{Method: r.HTTPMethod, Query: r.RawQuery, Header: requestHeader{h}, IsHTTP2: true}
	status, body := httpadapter.LocalResponse{Status: admission.Status, Body: admission.Body, Admission: admission}.Format(request, responseHeader{&c.Response.Header})
	switch refused := admission.Outcome() == engine.Refused; {
	case refused && isNginx:
		status = http.StatusForbidden
	case refused && status < http.StatusMultipleChoices: // the proxy treats 2xx as allowed
		status = http.StatusTooManyRequests
	case status < http.StatusMultipleChoices:
		status = admission.Status
	}
	if admission.Outcome() != engine.Refused && (admission.Status == http.StatusNotImplemented || !admission.Client.IsValid()) { // the proxy or the policy is misconfigured
		s.opts.Log.Warn("cannot decide a forward-auth request", "error", admission.Reason)
	}
	c.SetStatusCode(status)
	c.SetBody(body)
}

type requestHeader struct{ *fasthttp.RequestHeader }

func (h requestHeader) Get(name string) string { return zerocopy.String(h.Peek(name)) }

type responseHeader struct{ *fasthttp.ResponseHeader }

func (h responseHeader) Get(name string) string { return zerocopy.String(h.Peek(name)) }
