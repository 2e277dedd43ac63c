// Package demo implements "weir demo": two gateways that share a store, a sample backend,
// simulated clients and the dashboard, in one process and on loopback.
//
// In a user's Redis it writes only keys that expire, under a random prefix. Outages are
// simulated in the process and do not affect Redis.
package demo

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
)

const anyPort = "127.0.0.1:0"

//go:embed policy.yaml
var policyFile []byte

// Options configure [Run].
type Options struct {
	// Listen and AdminListen are the first gateway's addresses. An address that is in use is
	// replaced by a free loopback port.
	Listen, AdminListen string
	// Redis is the URL of the store. If it is empty, the gateways share a memory store.
	Redis string
	Out   io.Writer
	// Redraw overwrites the statistics table with ANSI escape sequences instead of appending a
	// new one.
	Redraw  bool
	Version string
}

type demo struct {
	Options
	gateways  []*gateway
	transport *http.Transport
	faults    *faultInjector
	backend   backend
	clients   []*client
	keyPrefix string // random prefix of the Redis keys

	load       atomic.Int64 // requests per second
	algorithm  atomic.Value // string; the algorithm of the limit "api"
	burstMutex sync.Mutex
}

type gateway struct {
	*server.Server
	reload chan os.Signal
	// responseCount and failedCount count client requests since the start of the last
	// simulated outage.
	responseCount, failedCount atomic.Int64
}

// Run runs the demo until ctx is canceled.
func Run(ctx context.Context, opts Options) error {
	d := &demo{
		Options: opts, faults: newFaultInjector(), transport: &http.Transport{MaxIdleConnsPerHost: 64},
		clients: newClients(), keyPrefix: "weir-demo-" + strings.ToLower(rand.Text()[:8]),
	}
	d.load.Store(initialLoad)
	d.algorithm.Store(algorithms[0])
	d.backend.serviceMillis.Store(minServiceMillis)

	listener, err := net.Listen("tcp", anyPort)
	if err != nil {
		return fmt.Errorf("cannot start the sample backend: %w", err)
	}
	backendServer := &http.Server{Handler: &d.backend, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = backendServer.Serve(listener) }()
	defer backendServer.Close()
	defer d.transport.CloseIdleConnections()

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	err = cmp.Or(d.addGateways("http://"+listener.Addr().String()), d.faults.checkConnectivity())
	if err != nil {
		stop() // With ctx canceled, Run below only releases each gateway's resources.
	}
	for _, g := range d.gateways {
		group.Go(func() error { return g.Run(ctx) })
	}
	if err == nil {
		d.printInstructions()
		d.runClients(ctx)
	}
	return cmp.Or(err, group.Wait())
}

func (d *demo) addGateways(upstream string) error {
	for range 2 {
		reload := make(chan os.Signal, 1)
		node, err := d.newServer(upstream, reload)
		if err != nil {
			return err
		}
		d.gateways = append(d.gateways, &gateway{Server: node, reload: reload})
	}
	return nil
}

func (d *demo) newServer(upstream string, reload <-chan os.Signal) (*server.Server, error) {
	settings := append(buildBurstLimits(),
		compiler.Set("demo", "upstream", upstream),
		compiler.Set("demo", "listen", selectListenAddress(d.Listen)),
		compiler.Set("demo", "admin_listen", selectListenAddress(d.AdminListen)),
	)
	if d.Redis != "" {
		settings = append(settings,
			compiler.Set("--redis", "store.url", d.Redis),
			compiler.Set("demo", "store.prefix", d.keyPrefix),
			compiler.Set("demo", "store.timeout", "1s"),   // Redis may be remote
			compiler.Set("demo", "store.clock", "caller"), // runBurst computes window boundaries from the local clock
		)
	}
	return server.New(server.Options{
		Load: func() (*compiler.File, error) {
			algorithm := compiler.Set("demo", "limits.api.algorithm", d.algorithm.Load().(string))
			return compiler.Parse("demo", policyFile, append(settings, algorithm)...)
		},
		Reload: reload, WrapStore: d.faults.wrapStore, Demo: d.newControlHandler(), Version: d.Version,
		Log: slog.New(slog.DiscardHandler), // The dashboard shows errors, and log lines would corrupt the statistics table.
	})
}

func (g *gateway) requestReload() {
	select {
	case g.reload <- syscall.SIGHUP:
	default: // a reload is already pending
	}
}

func (g *gateway) buildURL(listener, path string) string { return "http://" + g.Addr(listener) + path }

func selectListenAddress(address string) string {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return anyPort
	}
	_ = listener.Close()
	return address
}
