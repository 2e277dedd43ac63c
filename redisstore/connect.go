package redisstore

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/rueidis"
)

const (
	reconnectInterval = 200 * time.Millisecond
	// clientCloseDelay lets the calls on a replaced client finish before it is closed.
	clientCloseDelay = time.Second
	// discoveryTimeout bounds the topology queries of a new client, which would otherwise
	// wait for lateReplyTimeout if a server stalled after the handshake.
	discoveryTimeout = 10 * time.Second
)

// runReconnectLoop reconnects while any batcher has failed, until the store is closed.
func (s *Store) runReconnectLoop() {
	ticker := time.NewTicker(reconnectInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-s.closing.Done():
			return
		}
		if s.Err() != nil {
			_ = s.connectClient() // the failed batchers record the error
		}
	}
}

// connectClient creates a client, and replaces the current one if a failed batcher passes
// its probes on the new one. A new client recovers from a hung connection, a demoted
// primary, a stale slot map and a changed DNS record alike.
func (s *Store) connectClient() error {
	client, err := s.dialClient()
	if err != nil {
		s.updateFailures(err)
		return err
	}
	batchers := s.batchers[:client.getBatcherCount()]
	wasFailed, failures := make([]bool, len(batchers)), make([]error, len(batchers))
	var probes sync.WaitGroup
	for i := range batchers {
		if wasFailed[i] = batchers[i].failure.Load() != nil; wasFailed[i] {
			probes.Go(func() { failures[i] = s.verifyClient(client, batchers[i].tag) })
		}
	}
	probes.Wait()

	var recoveredBatchers []*batcher
	for i := range batchers {
		if wasFailed[i] && failures[i] == nil {
			recoveredBatchers = append(recoveredBatchers, &batchers[i])
		}
	}
	if err = selectFailure(failures); err != nil {
		s.updateFailures(err)
	}
	if len(recoveredBatchers) == 0 {
		s.background.Go(client.Close)
		return err
	}
	for i := range batchers {
		if !wasFailed[i] { // open the connection now, so that no decision waits for it
			probes.Go(func() { _ = s.verifyClient(client, batchers[i].tag) })
		}
	}
	probes.Wait()
	s.swapClient(client)
	for _, b := range recoveredBatchers {
		probes.Go(func() {
			b.resolveBeforeRecovery()
			b.failure.Store(nil)
		})
	}
	probes.Wait()
	return err
}

// selectFailure returns the first error reply in failures, which may name a
// misconfiguration, or else the first error.
func selectFailure(failures []error) error {
	if i := slices.IndexFunc(failures, isErrorReply); i >= 0 {
		return failures[i]
	}
	return cmp.Or(failures...)
}

func (s *Store) dialClient() (*client, error) {
	option := s.clientOption
	if oldClient := s.client.Load(); oldClient != nil && oldClient.Mode() == rueidis.ClientModeCluster {
		// Add the known nodes, since those in the URL may have failed.
		addresses := slices.AppendSeq(slices.Clone(option.InitAddress), maps.Keys(oldClient.Nodes()))
		option.InitAddress = slices.Compact(slices.Sorted(slices.Values(addresses)))
	}
	ctx, cancel := context.WithTimeout(s.closing, discoveryTimeout+time.Duration(len(option.InitAddress)+1)*option.Dialer.Timeout)
	defer cancel()
	client, err := newClient(ctx, option)
	if err != nil {
		return nil, err
	}
	if client.isSharded, err = s.detectSharding(client); err != nil {
		s.background.Go(client.Close)
		return nil, err
	}
	return client, nil
}

// updateFailures replaces the error of each failed batcher with cause.
func (s *Store) updateFailures(cause error) {
	err := wrapNotApplied(cause)
	for i := range s.batchers {
		if failure := &s.batchers[i].failure; failure.Load() != nil {
			failure.Store(&err)
		}
	}
}

func (s *Store) swapClient(client *client) {
	oldClient := s.client.Swap(client)
	s.batcherCount.Store(int32(client.getBatcherCount()))
	if oldClient != nil {
		s.background.Go(func() {
			select {
			case <-time.After(clientCloseDelay + s.opts.Timeout):
			case <-s.closing.Done():
			}
			oldClient.Close()
		})
	}
	s.background.Go(func() { s.checkEvictionPolicy(client) })
}

// checkEvictionPolicy logs a warning, once, if a server may evict keys. It uses INFO,
// since managed services often forbid CONFIG.
func (s *Store) checkEvictionPolicy(client *client) {
	for address, node := range client.Nodes() {
		ctx, cancel := context.WithTimeout(s.closing, s.clientOption.Dialer.Timeout)
		info, err := node.Do(ctx, node.B().Info().Section("memory").Build()).ToString()
		cancel()
		_, policy, found := strings.Cut(info, "\nmaxmemory_policy:")
		policy, _, _ = strings.Cut(policy, "\r")
		if err != nil || !found || policy == "noeviction" || strings.Contains(info, "\nmaxmemory:0\r") {
			continue
		}
		s.evictionWarning.Do(func() {
			s.opts.Logger.Warn("Redis may evict counters when it is full, which resets their limits; set maxmemory-policy to noeviction",
				"server", address, "maxmemory_policy", policy)
		})
	}
}

var errNotConnected = errors.New("not connected to Redis yet")
