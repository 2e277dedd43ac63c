package upstream

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testutil"
)

var (
	errClientDisconnected = errors.New("the client disconnected")
	errUpstream           = errors.New("the upstream failed")
)

// newTestBalancer returns a Balancer with one target per letter of hosts.
func newTestBalancer(hosts string) *Balancer {
	var urls []*url.URL
	for _, host := range hosts {
		urls = append(urls, &url.URL{Scheme: "http", Host: string(host)})
	}
	return NewBalancer(urls, func(origin Origin) *Server { return NewServer(origin, nil, testutil.DiscardLogger) }, func(*Target, *Error) {})
}

func respondWith(status int) func(*Target) error {
	return func(target *Target) error {
		target.RecordConnected()
		target.RecordResponse(status)
		return nil
	}
}

func failAfter(delay time.Duration, err error) func(*Target) error {
	return func(target *Target) error {
		if !IsUnreachable(err) {
			target.RecordConnected()
		}
		time.Sleep(delay)
		return err
	}
}

// runTraffic starts a request every interval for duration. Host a runs sendToA, and the
// others respond with 200 after 1 ms. It returns the start time of each request to host a.
func runTraffic(b *Balancer, duration, interval time.Duration, sendToA func(*Target) error) (offsets []time.Duration) {
	var (
		requests sync.WaitGroup
		mu       sync.Mutex
	)
	for offset := time.Duration(0); offset < duration; offset += interval {
		requests.Go(func() {
			_ = b.TryTargets(context.Background(), func(target *Target) error {
				if target.Host != "a" {
					time.Sleep(time.Millisecond)
					return respondWith(200)(target)
				}
				mu.Lock()
				offsets = append(offsets, offset)
				mu.Unlock()
				return sendToA(target)
			})
		})
		time.Sleep(interval)
	}
	requests.Wait()
	return offsets
}

// listSelections sends requestCount requests in sequence, and returns the host of each attempt.
func listSelections(b *Balancer, requestCount int, send func(*Target) error) (hosts string) {
	for range requestCount {
		_ = b.TryTargets(context.Background(), func(target *Target) error {
			hosts += target.Host
			return send(target)
		})
	}
	return hosts
}

func TestFaultyServerIsEjectedAndRestored(t *testing.T) {
	for name, sendToA := range map[string]func(*Target) error{
		"hung, client timeout": failAfter(time.Second, errClientDisconnected),
		"hung, Weir's timeout": failAfter(5*time.Second, &Error{CauseTimeout, errUpstream}),
		"closes immediately":   failAfter(0, &Error{CauseResponse, errUpstream}),
		"refuses connections":  failAfter(0, &Error{CauseConnect, errUpstream}),
		"responds with 500":    respondWith(500),
		"responds with 503":    respondWith(503),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newTestBalancer("ab")
				if offsets := runTraffic(b, 3*time.Minute, 100*time.Millisecond, sendToA); len(offsets) > maxConsecutiveFailures+9 {
					t.Errorf("the faulty server received %d of 1800 requests, at %v", len(offsets), offsets)
				}
				time.Sleep(maxEjection)
				if hosts := listSelections(b, 10, respondWith(200)); strings.Count(hosts, "a") != 5 {
					t.Errorf("selections after recovery = %s, expected 5 of a", hosts)
				}
			})
		})
	}
}

func TestEjectionDoublesUpToCapAndResetsAfterRecovery(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newTestBalancer("ab")
		for range 2 {
			offsets := runTraffic(b, 100*time.Second, 100*time.Millisecond, respondWith(502))
			var gapSeconds []int
			for i := maxConsecutiveFailures; i < len(offsets); i++ {
				gapSeconds = append(gapSeconds, int((offsets[i] - offsets[i-1]).Seconds()))
			}
			if expected := []int{2, 4, 8, 16, 30, 30}; !slices.Equal(gapSeconds, expected) {
				t.Errorf("seconds between trials = %v, expected %v", gapSeconds, expected)
			}
			runTraffic(b, 3*maxEjection, time.Second, respondWith(200))
		}
	})
}

func TestEjectedServerReceivesOneTrialAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newTestBalancer("ab")
		runTraffic(b, time.Second, 100*time.Millisecond, respondWith(503))
		b.targets[1].outstandingCount.Add(100) // load alone would select host a
		if offsets := runTraffic(b, 20*time.Second, 100*time.Millisecond, failAfter(time.Minute, nil)); len(offsets) != 1 {
			t.Errorf("trials at %v, expected one", offsets)
		}
	})
}

func TestHealthyServerIsNotEjected(t *testing.T) {
	for name, runRequests := range map[string]func(*Balancer){
		"clients disconnect immediately": func(b *Balancer) {
			listSelections(b, 20, failAfter(time.Millisecond, errClientDisconnected))
		},
		"streams are aborted": func(b *Balancer) {
			listSelections(b, 20, func(target *Target) error {
				target.RecordResponse(200)
				return failAfter(time.Minute, errClientDisconnected)(target)
			})
		},
		"failures are not consecutive": func(b *Balancer) {
			for range 5 {
				listSelections(b, 2, respondWith(404))
				listSelections(b, 2*(maxConsecutiveFailures-1), respondWith(503))
			}
		},
		"slow requests time out while others succeed": func(b *Balancer) {
			var requests sync.WaitGroup
			for range 20 {
				requests.Go(func() { listSelections(b, 1, failAfter(time.Minute, &Error{CauseTimeout, errUpstream})) })
				synctest.Wait()
			}
			listSelections(b, 2, respondWith(200))
			requests.Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newTestBalancer("ab")
				runRequests(b)
				for _, target := range b.targets {
					if ejectionCount, load := target.ejectionCount.Load(), target.outstandingCount.Load(); ejectionCount != 0 || load != 0 {
						t.Errorf("%s has %d ejections and %d outstanding requests, expected none", target.Host, ejectionCount, load)
					}
				}
			})
		})
	}
}

func TestOpenStreamsDoNotCountAsLoad(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		offsets := runTraffic(newTestBalancer("ab"), 100*time.Second, time.Second, func(target *Target) error {
			target.RecordResponse(101)
			return failAfter(time.Hour, nil)(target)
		})
		if len(offsets) != 50 {
			t.Errorf("the server with open streams received %d of 100 requests, expected 50", len(offsets))
		}
	})
}

func TestSelectionOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newTestBalancer("abc")
		refuseConnection := failAfter(0, &Error{CauseConnect, errUpstream})
		assertSelections := func(description string, requestCount int, send func(*Target) error, expected string) {
			if actual := listSelections(b, requestCount, send); actual != expected {
				t.Errorf("%s: selected %s, expected %s", description, actual, expected)
			}
		}
		assertSelections("all idle", 6, respondWith(200), "abcabc")
		b.targets[0].outstandingCount.Add(1)
		assertSelections("a is loaded", 4, respondWith(200), "bcbc")
		b.targets[0].outstandingCount.Add(-1)
		assertSelections("all unreachable", 2, refuseConnection, "abcabc")
		assertSelections("all ejected, and a recovers", 3, respondWith(200), "aaa")
		time.Sleep(minEjection)
		assertSelections("all recover", 6, respondWith(200), "bcabca")
	})
}

func TestTryTargetsDoesNotAllocate(t *testing.T) {
	for _, hosts := range []string{"a", "abc"} {
		b, send := newTestBalancer(hosts), respondWith(200)
		if allocationCount := testing.AllocsPerRun(1000, func() { _ = b.TryTargets(context.Background(), send) }); allocationCount != 0 {
			t.Errorf("%d targets: %v allocations, expected 0", len(hosts), allocationCount)
		}
	}
}
