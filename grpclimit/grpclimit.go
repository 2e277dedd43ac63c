// Package grpclimit provides rate limiting interceptors for gRPC servers.
//
// A policy evaluates a call as a POST whose path is the full method name, such as
// /shop.Orders/Create, and whose headers are its metadata. A stream is one request,
// regardless of its number of messages, and holds a concurrency slot until it ends.
//
// A refused call fails with RESOURCE_EXHAUSTED and a RetryInfo detail. The rate
// limit headers are sent as metadata. A policy's request_headers replace the client's
// metadata in the handler's context.
package grpclimit

import (
	"context"
	"log/slog"
	"net/http"
	"net/netip"
	"strings"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/grpcstatus"
	compiled "github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/policy"
)

var frontEnd = compiled.FrontEnd{Name: "gRPC interceptors", Unsupported: compiled.CapabilityBody | compiled.CapabilityResponseCost}

// Interceptors apply one policy to a server's calls.
type Interceptors struct {
	engine     *engine.Engine
	log        *slog.Logger
	attributes func(context.Context) map[string]string
}

// An Option configures [New].
type Option func(*Interceptors)

// WithLogger sends warnings to log instead of [slog.Default].
func WithLogger(log *slog.Logger) Option { return func(i *Interceptors) { i.log = log } }

// WithAttributes supplies values for the policy's attributes, such as the user that
// an earlier interceptor put in the call's context.
func WithAttributes(getAttributes func(context.Context) map[string]string) Option {
	return func(i *Interceptors) { i.attributes = getAttributes }
}

// New returns interceptors that apply p's limits, counting in lim's store. It logs a
// warning for each limit that reads a body or settles a cost, because a call that matches
// such a limit fails.
func New(p *policy.Policy, lim *weir.Limiter, opts ...Option) *Interceptors {
	i := &Interceptors{log: slog.Default()}
	for _, opt := range opts {
		opt(i)
	}
	for _, problem := range compiled.Unwrap(p).FindUnsupportedLimits(frontEnd) {
		i.log.Warn("the policy may not behave as intended", "warning", problem.String())
	}
	i.engine = engine.New(compiled.Unwrap(p), lim, i.log)
	return i
}

// Unary is a [grpc.UnaryServerInterceptor].
func (i *Interceptors) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
	err = i.serveCall(ctx, info.FullMethod, func(ctx context.Context, _ *engine.Admission) (err error) {
		resp, err = handler(ctx, req)
		return err
	})
	return resp, err
}

// Stream is a [grpc.StreamServerInterceptor].
func (i *Interceptors) Stream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return i.serveCall(stream.Context(), info.FullMethod, func(ctx context.Context, admission *engine.Admission) error {
		if info.IsClientStream {
			admission.StopTiming() // the client determines when the first response is due
		} else if admission.IsTimed() {
			timed := &timedStream{ServerStream: stream, admission: admission}
			defer timed.observed.Do(func() {}) // a goroutine that outlives the handler must not use the admission
			stream = timed
		}
		if i.engine.Policy().HasRequestHeaders() {
			stream = streamWithContext{stream, ctx}
		}
		return handler(srv, stream)
	})
}

// A timedStream reports its first message to an adaptive limit.
type timedStream struct {
	grpc.ServerStream
	admission *engine.Admission
	observed  sync.Once
}

func (s *timedStream) SendMsg(message any) error {
	s.observed.Do(s.admission.ObserveFirstByte)
	return s.ServerStream.SendMsg(message)
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// withRequestHeaders returns ctx with fields in place of the client's incoming metadata.
func withRequestHeaders(ctx context.Context, fields httpheader.List) context.Context {
	if len(fields) == 0 {
		return ctx
	}
	md, found := metadata.FromIncomingContext(ctx) // a copy
	if !found {
		md = make(metadata.MD)
	}
	httpheader.ReplaceInMap(md, fields, strings.ToLower)
	return metadata.NewIncomingContext(ctx, md)
}

func (i *Interceptors) serveCall(ctx context.Context, method string, handle func(context.Context, *engine.Admission) error) error {
	in := compiled.Input{Request: newCallRequest(ctx, method), FrontEnd: frontEnd}
	if i.attributes != nil {
		in.Attributes = compiled.AttributesFromMap(i.attributes(ctx))
	}
	admission := i.engine.DecideInput(ctx, in)
	defer admission.Finish()
	admission.Wait(ctx)
	setHeaders(ctx, admission)
	if admission.Status != 0 {
		return newRefusalError(ctx, admission)
	}
	err := handle(withRequestHeaders(ctx, admission.RequestHeaders()), admission)
	// The client's cancellation or deadline may have caused err, and must not trigger a refund.
	if err == nil || ctx.Err() == nil {
		admission.ObserveResponse(getHTTPStatus(err), new(httpheader.List))
		admission.Settle()
	}
	return err
}

func setHeaders(ctx context.Context, admission *engine.Admission) {
	var headers httpheader.List
	admission.WriteHeaders(&headers)
	headers.Del("Content-Type") // gRPC sends no refusal body
	headers.Del("Cache-Control")
	md := make(metadata.MD, len(headers))
	for _, h := range headers {
		md.Append(h.Name, h.Value)
	}
	_ = grpc.SetHeader(ctx, md) // fails only if an earlier interceptor has sent the headers
}

// newRefusalError returns the gRPC error for an admission whose Status is not 0.
func newRefusalError(ctx context.Context, admission *engine.Admission) error {
	if admission.Outcome() == engine.Abandoned {
		return status.FromContextError(ctx.Err()).Err()
	}
	code, message := grpcstatus.FromHTTP(admission.Status, admission.RefusedBy, admission.Reason)
	st := status.New(codes.Code(code), message)
	if statusWithDetails, err := st.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(admission.RetryAfter)}); err == nil && admission.RetryAfter > 0 {
		st = statusWithDetails
	}
	return st.Err()
}

// getHTTPStatus returns the HTTP status that a limit's "count" field matches for the
// handler's err.
func getHTTPStatus(err error) int {
	st, ok := status.FromError(err)
	if !ok {
		st = status.FromContextError(err)
	}
	return grpcstatus.ToHTTP(grpcstatus.Code(st.Code()))
}

// A callRequest is a [compiled.Request] whose headers are the call's metadata.
type callRequest struct {
	compiled.StaticRequest
	ctx context.Context
}

func newCallRequest(ctx context.Context, method string) *callRequest {
	c := &callRequest{compiled.StaticRequest{HTTPMethod: http.MethodPost, RawPath: method}, ctx}
	if authority := metadata.ValueFromIncomingContext(ctx, ":authority"); len(authority) > 0 {
		c.Authority = authority[0]
	}
	if p, ok := peer.FromContext(ctx); ok && p.Addr != nil {
		address, _ := netip.ParseAddrPort(p.Addr.String()) // a Unix socket peer has no IP address
		c.Address = address.Addr()
	}
	return c
}

func (c *callRequest) AppendHeader(dst []string, name string) []string {
	if name == "Host" {
		return append(dst, c.Authority)
	}
	return append(dst, metadata.ValueFromIncomingContext(c.ctx, name)...)
}
