package grpclimit_test

import (
	"context"
	"testing"

	"google.golang.org/grpc/codes"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/weir/weir/internal/testutil"
)

func TestStreamHoldsSlotOfQueue(t *testing.T) {
	for _, concurrent := range []string{"1", "{adaptive: {max: 1}}"} {
		client, ended := startServer(t, "limits: {api: {concurrent: "+concurrent+", queue: {timeout: 10ms}}}")
		ctx, cancel := context.WithCancel(t.Context())
		testutil.Must(testutil.Must(client.Watch(ctx, &healthapi.HealthCheckRequest{})).Recv())
		_, err := client.Check(t.Context(), &healthapi.HealthCheckRequest{})
		testutil.AssertEqual(t, concurrent+": code during the stream", status.Code(err), codes.ResourceExhausted)
		cancel()
		<-ended
		_, err = client.Check(t.Context(), &healthapi.HealthCheckRequest{})
		testutil.AssertNoError(t, err)
	}
}
