package grpclimit_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthapi "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/grpclimit"
	"github.com/weir/weir/policy"
)

func Example() {
	p, err := policy.CompileLimits(weir.TokenBucket(2, time.Hour)) // or policy.Load
	if err != nil {
		log.Fatal(err)
	}
	lim, err := weir.New() // add weir.WithStore to share counters across processes
	if err != nil {
		log.Fatal(err)
	}
	limits := grpclimit.New(p, lim)
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(limits.Unary), grpc.ChainStreamInterceptor(limits.Stream))
	healthapi.RegisterHealthServer(server, health.NewServer())

	client, stop := serveOnLoopback(server)
	defer stop()
	for range 3 {
		_, err := client.Check(context.Background(), &healthapi.HealthCheckRequest{})
		fmt.Println(status.Code(err))
	}
	// Output:
	// OK
	// OK
	// ResourceExhausted
}
