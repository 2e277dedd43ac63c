package grpclimit_test

import (
	"context"

	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/grpclimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/blockingstore"
	"github.com/weir/weir/policy"
)

func TestCancelledStreamIsCounted(t *testing.T) {
	client, ended := startServer(t, "limits: {failures: {rate: 1/min, count: {status: 401}}}")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	testutil.Must(testutil.Must(client.Watch(ctx, &healthapi.HealthCheckRequest{})).Recv())
	cancel()
	<-ended
	if _, err := client.Check(t.Context(), &healthapi.HealthCheckRequest{}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("the next call returned %v, expected %v", err, codes.ResourceExhausted)
	}
}

func TestSlotIsReleasedIfClientCancelsDuringStoreCall(t *testing.T) {
	for _, isIncomplete := range []bool{false, true} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		store := blockingstore.New(isIncomplete, cancel)
		limits := grpclimit.New(testutil.Must(policy.Parse("weir.yaml", []byte("limits: {slots: {key: global, concurrent: 1}}"))), testutil.Must(weir.New(weir.WithStore(store))))
		sendCall := func(ctx context.Context) error {
			_, err := limits.Unary(ctx, nil, &grpc.UnaryServerInfo{FullMethod: "/test.Echo/Say"}, func(ctx context.Context, _ any) (any, error) { return nil, ctx.Err() })
			return err
		}
		if sendCall(ctx) == nil {
			t.Error("the cancelled call succeeded, expected an error")
		}
		store.WaitForRelease(t)
		if err := sendCall(t.Context()); err != nil {
			t.Errorf("the next call returned %v, expected nil", err)
		}
	}
}
