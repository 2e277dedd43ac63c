package envoy

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
)

const (
	// A request larger than maxMessageSize is refused without being decoded. Only a request
	// larger than maxReceiveSize, twice Envoy's highest header limit, causes a gRPC error.
	maxMessageSize = 1 << 20
	maxReceiveSize = 16 << 20
	// streamWorkerCount is the size of gRPC's goroutine pool, which avoids regrowing stacks. A call
	// occupies a worker while it waits for Redis, so the pool must be large enough to fill a
	// Redis batch.
	streamWorkerCount = 256
	// A static flow-control window disables gRPC's bandwidth-estimation pings.
	windowSize = 1 << 20
)

// A Handler implements ShouldRateLimit by filling in the reply.
type Handler func(context.Context, *rls.RateLimitRequest, *Reply) error

// serveStream serves the unary call as a stream of one message in each direction. The wire
// format is identical, and the reply can be returned to its pool after SendMsg.
func (h Handler) serveStream(_ any, call grpc.ServerStream) error {
	var req receivedRequest
	if err := call.RecvMsg(&req); err != nil {
		return err
	}
	reply := newReply()
	defer reply.release()
	if req.tooLarge {
		reply.setRefusal(http.StatusRequestEntityTooLarge, "the request's descriptors are larger than 1 MiB")
	} else if err := h(call.Context(), &req.message, reply); err != nil {
		return err
	}
	return call.SendMsg(reply.buildResponse())
}

// A Server serves RLS and gRPC health.
type Server struct {
	grpc   *grpc.Server
	health *health.Server
}

// NewServer returns a server, which uses TLS unless tlsConfig is nil.
func NewServer(handler Handler, tlsConfig *tls.Config) *Server {
	options := []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(proto.Name)}),
		grpc.MaxRecvMsgSize(maxReceiveSize),
		grpc.NumStreamWorkers(streamWorkerCount),
		grpc.StaticStreamWindowSize(windowSize),
		grpc.StaticConnWindowSize(windowSize),
		// gRPC's default policy disconnects an Envoy that has connection_keepalive set.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 100 * time.Millisecond, PermitWithoutStream: true}),
	}
	if tlsConfig != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(tlsConfig)))
	}
	s := &Server{grpc: grpc.NewServer(options...), health: health.NewServer()}
	service := rls.RateLimitService_ServiceDesc
	service.Methods, service.Streams = nil, []grpc.StreamDesc{{StreamName: "ShouldRateLimit", Handler: handler.serveStream}}
	s.grpc.RegisterService(&service, nil)
	healthapi.RegisterHealthServer(s.grpc, s.health)
	for _, name := range []string{"ratelimit", service.ServiceName} {
		s.health.SetServingStatus(name, healthapi.HealthCheckResponse_SERVING)
	}
	return s
}

// Serve accepts connections on l until Shutdown.
func (s *Server) Serve(l net.Listener) error { return s.grpc.Serve(l) }

// StartDrain makes health checks fail. Calls are still served.
func (s *Server) StartDrain() { s.health.Shutdown() }

// Shutdown waits for calls in flight, and aborts them if ctx ends first.
func (s *Server) Shutdown(ctx context.Context) error {
	cancelStop := context.AfterFunc(ctx, s.grpc.Stop)
	s.grpc.GracefulStop()
	if !cancelStop() {
		return ctx.Err()
	}
	return nil
}
