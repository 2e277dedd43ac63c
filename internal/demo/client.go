package demo

import (
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/server"
)

const (
	initialLoad  = 120
	maxLoad      = 1000
	sendInterval = 20 * time.Millisecond
	// clientTimeout also bounds the requests in flight, since clients do not wait for responses.
	clientTimeout = time.Second
)

// A client is a simulated customer that sends requests to the gateways in round-robin
// order.
type client struct {
	name string
	// loadShare is the client's mean fraction of the total load. Its rate varies sinusoidally
	// by the fraction amplitude over each period, so that the charts are not flat.
	loadShare, amplitude float64
	period               time.Duration

	allowedCount, refusedCount, timeoutCount, failedCount atomic.Int64
}

func newClients() []*client {
	return []*client{
		{name: "acme", loadShare: .33, amplitude: .5, period: 31 * time.Second},
		{name: "globex", loadShare: .2, amplitude: .3, period: 19 * time.Second},
		{name: "initech", loadShare: .12, amplitude: .5, period: 23 * time.Second},
		{name: "hobbyist", loadShare: .04, amplitude: .4, period: 13 * time.Second},
		{name: "greedy-bot", loadShare: .31, amplitude: .3, period: 43 * time.Second},
	}
}

// runClients generates load and prints statistics until ctx is canceled.
func (d *demo) runClients(ctx context.Context) {
	var senders sync.WaitGroup
	for _, c := range d.clients {
		senders.Go(func() { d.generateLoad(ctx, c) })
	}
	d.printStats(ctx)
	senders.Wait()
}

// generateLoad sends c's requests until ctx is canceled. Missed ticks are dropped, so an
// overloaded machine receives less load.
func (d *demo) generateLoad(ctx context.Context, c *client) {
	var requests sync.WaitGroup
	defer requests.Wait()
	startTime, pendingRequests, gatewayIndex := time.Now(), 0.0, 0
	runPeriodically(ctx, sendInterval, func() {
		phase := 2 * math.Pi * float64(time.Since(startTime)) / float64(c.period)
		pendingRequests += float64(d.load.Load()) * c.loadShare * (1 + c.amplitude*math.Sin(phase)) * sendInterval.Seconds()
		for ; pendingRequests >= 1; pendingRequests, gatewayIndex = pendingRequests-1, gatewayIndex+1 {
			g := d.gateways[gatewayIndex%len(d.gateways)]
			requests.Go(func() { d.sendClientRequest(ctx, c, g) })
		}
	})
}

// sendClientRequest sends one request of c to g, and counts its outcome.
func (d *demo) sendClientRequest(ctx context.Context, c *client, g *gateway) {
	ctx, cancel := context.WithTimeout(ctx, clientTimeout)
	defer cancel()
	switch status := d.sendRequest(ctx, g, workPath, c.name); {
	case status == http.StatusOK:
		c.allowedCount.Add(1)
		g.responseCount.Add(1)
	case status == http.StatusTooManyRequests, status == http.StatusServiceUnavailable:
		c.refusedCount.Add(1)
		g.responseCount.Add(1)
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		c.timeoutCount.Add(1)
	case ctx.Err() == nil:
		c.failedCount.Add(1)
		g.failedCount.Add(1)
	}
}

// sendRequest sends GET path to g as customer, and returns the response status, or 0 on an
// error.
func (d *demo) sendRequest(ctx context.Context, g *gateway, path, customer string) int {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, g.buildURL(server.Proxy, path), nil)
	if err != nil {
		return 0
	}
	request.Header.Set("X-Customer", customer)
	response, err := d.transport.RoundTrip(request)
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body) // Drain the body so that the connection is reused.
	return response.StatusCode
}

// runPeriodically calls action every interval until ctx is canceled.
func runPeriodically(ctx context.Context, interval time.Duration, action func()) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ticks:
			action()
		case <-ctx.Done():
			return
		}
	}
}
