package grpclimit_test

import (
	"context"
	"fmt"
	"testing"

	"google.golang.org/grpc"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/grpclimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
	"github.com/weir/weir/policy"
)

// An accountEchoServer fails each call with the account metadata that it received.
type accountEchoServer struct {
	healthapi.UnimplementedHealthServer
}

func (accountEchoServer) Check(ctx context.Context, _ *healthapi.HealthCheckRequest) (*healthapi.HealthCheckResponse, error) {
	md, _ := metadata.FromIncomingContext(ctx)
	return nil, fmt.Errorf("%v %v", md["x-account"], md["x_account"])
}

func (s accountEchoServer) Watch(_ *healthapi.HealthCheckRequest, stream healthapi.Health_WatchServer) error {
	_, err := s.Check(stream.Context(), nil)
	return err
}

func TestHandlerReceivesRequestHeadersAsMetadata(t *testing.T) {
	service := accountservice.Start(t, map[string]string{"key-1": `{"id": "acme"}`})
	p := testutil.Must(policy.Parse("weir.yaml", []byte(service.FormatAttributes("")+`request_headers: {X-Account: "{{account.id}}"}`)))
	limits := grpclimit.New(p, testutil.Must(weir.New()))
	server := grpc.NewServer(grpc.UnaryInterceptor(limits.Unary), grpc.StreamInterceptor(limits.Stream))
	healthapi.RegisterHealthServer(server, accountEchoServer{})
	client, stop := serveOnLoopback(server)
	defer stop()
	for key, expected := range map[string]string{"key-1": "[acme] []", "unknown": "[] []"} {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "x-key", key, "x-account", "forged", "x_account", "forged")
		_, err := client.Check(ctx, &healthapi.HealthCheckRequest{})
		testutil.AssertEqual(t, "unary call with "+key, status.Convert(err).Message(), expected)
		_, err = testutil.Must(client.Watch(ctx, &healthapi.HealthCheckRequest{})).Recv()
		testutil.AssertEqual(t, "stream with "+key, status.Convert(err).Message(), expected)
	}
}
