package grpclimit_test

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/grpclimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/policy"
)

func serveOnLoopback(server *grpc.Server) (client healthapi.HealthClient, stop func()) {
	l := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	conn := testutil.Must(grpc.NewClient(l.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	return healthapi.NewHealthClient(conn), func() {
		conn.Close()
		server.Stop()
	}
}

// startServer serves gRPC health under the policy in text, on a fixed clock. The channel
// receives a value each time the stream interceptor returns.
func startServer(t *testing.T, text string, opts ...grpclimit.Option) (healthapi.HealthClient, <-chan struct{}) {
	store := weir.NewMemoryStore(weir.MemoryOptions{Clock: func() time.Time { return time.Unix(1_800_000_000, 0) }})
	limits := grpclimit.New(testutil.Must(policy.Parse("weir.yaml", []byte(text))), testutil.Must(weir.New(weir.WithStore(store))), opts...)
	ended := make(chan struct{}, 10)
	signalEnd := func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		defer func() { ended <- struct{}{} }()
		return handler(srv, stream)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(limits.Unary), grpc.ChainStreamInterceptor(signalEnd, limits.Stream))
	healthapi.RegisterHealthServer(server, health.NewServer())
	client, stop := serveOnLoopback(server)
	t.Cleanup(stop)
	return client, ended
}

func TestUnary(t *testing.T) {
	client, _ := startServer(t, `
attributes: {plan: {}}
limits:
  api:
    when: {path: /grpc.health.v1.Health/Check, ip: 127.0.0.0/8}
    key: headers.X-API-Key
    rate: {by: plan, free: 1/min, default: 100/min}
`, grpclimit.WithAttributes(func(context.Context) map[string]string { return map[string]string{"plan": "free"} }))
	sendCall := func(keys ...string) (md metadata.MD, st *status.Status) {
		ctx := metadata.NewOutgoingContext(t.Context(), metadata.MD{"x-api-key": keys})
		_, err := client.Check(ctx, &healthapi.HealthCheckRequest{}, grpc.Header(&md))
		return md, status.Convert(err)
	}
	for _, key := range []string{"a", "b"} {
		if md, st := sendCall(key); st.Code() != codes.OK || strings.Join(md["x-ratelimit-remaining"], "") != "0" {
			t.Errorf("first call with key %s: status %v, metadata %v; expected OK and 0 remaining", key, st, md)
		}
	}
	md, st := sendCall("a")
	if st.Code() != codes.ResourceExhausted || strings.Join(md["retry-after"], "") != "60" || len(st.Details()) != 1 ||
		st.Details()[0].(*errdetails.RetryInfo).RetryDelay.AsDuration() != time.Minute {
		t.Errorf("second call: status %v, details %v, metadata %v; expected ResourceExhausted and a retry delay of 1m", st, st.Details(), md)
	}
	if _, st := sendCall("c", "d"); st.Code() != codes.InvalidArgument {
		t.Errorf("call with two keys: status %v, expected InvalidArgument", st)
	}
}

func TestCountMatchesGRPCStatusCode(t *testing.T) {
	client, _ := startServer(t, "limits: {misses: {rate: 1/min, count: {status: 404}}}")
	for i, expected := range []codes.Code{codes.OK, codes.OK, codes.NotFound, codes.ResourceExhausted} {
		service := map[codes.Code]string{codes.NotFound: "unknown"}[expected]
		if _, err := client.Check(t.Context(), &healthapi.HealthCheckRequest{Service: service}); status.Code(err) != expected {
			t.Errorf("call %d: %v, expected %v", i+1, err, expected)
		}
	}
}

func TestStreamHoldsConcurrencySlot(t *testing.T) {
	client, ended := startServer(t, "limits: {streams: {concurrent: 1}}")
	assertWatch := func(ctx context.Context, expected codes.Code) {
		t.Helper()
		if _, err := testutil.Must(client.Watch(ctx, &healthapi.HealthCheckRequest{})).Recv(); status.Code(err) != expected {
			t.Fatalf("Recv returned %v, expected %v", err, expected)
		}
	}
	first, cancel := context.WithCancel(t.Context())
	assertWatch(first, codes.OK)
	assertWatch(t.Context(), codes.ResourceExhausted)
	cancel()
	<-ended
	<-ended
	assertWatch(t.Context(), codes.OK)
}

func TestBodyKeyedLimitFailsCallAndLogsWarning(t *testing.T) {
	var log bytes.Buffer
	client, _ := startServer(t, "limits: {models: {key: body.model, rate: 1/min}}", grpclimit.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
	_, err := client.Check(t.Context(), &healthapi.HealthCheckRequest{})
	if status.Code(err) != codes.Internal || !strings.Contains(err.Error(), "models") || !strings.Contains(log.String(), "models") {
		t.Errorf("error = %v, log = %q; expected code Internal and the limit's name in both", err, &log)
	}
}
