package jwtauth

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/weir/weir"
)

const (
	refreshInterval = 5 * time.Minute
	fetchTimeout    = 3 * time.Second
	maxKeySetSize   = 1 << 20
)

// A keySource caches a JWKS and refreshes it. A failed fetch keeps the last valid set.
type keySource struct {
	url    string // empty if the keys are fixed
	client *http.Client
	log    *slog.Logger
	// fetchLimiter prevents tokens with unknown key IDs from overloading the issuer.
	fetchLimiter *weir.Limiter

	current   atomic.Pointer[keySet]
	refreshAt atomic.Int64 // Unix seconds

	mu        sync.Mutex
	fetchDone chan struct{} // closed when the fetch in progress completes
}

func newKeySource(url string, log *slog.Logger) *keySource {
	fetchLimiter, _ := weir.New(weir.TokenBucket(1, 5*time.Second).WithCapacity(5))
	s := &keySource{url: url, client: &http.Client{Timeout: fetchTimeout}, log: log, fetchLimiter: fetchLimiter}
	s.current.Store(new(keySet))
	return s
}

// getKeySet returns the current set, and starts a background fetch every refreshInterval.
func (s *keySource) getKeySet(now time.Time) *keySet {
	if refreshAt := s.refreshAt.Load(); now.Unix() >= refreshAt && s.refreshAt.CompareAndSwap(refreshAt, now.Add(refreshInterval).Unix()) {
		s.startFetch()
	}
	return s.current.Load()
}

// refreshKeySet waits for a fetch, if fetchLimiter allows one, and returns the current set.
func (s *keySource) refreshKeySet() *keySet {
	if done := s.startFetch(); done != nil {
		<-done
	}
	return s.current.Load()
}

func (s *keySource) startFetch() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.fetchDone != nil || s.url == "" {
		return s.fetchDone
	}
	if d, _ := s.fetchLimiter.Allow(context.Background(), ""); !d.Allowed {
		return nil
	}
	s.fetchDone = make(chan struct{})
	go func() {
		if err := s.fetchKeySet(); err != nil {
			s.log.Warn("cannot fetch the JWT key set; tokens signed with uncached keys provide no attributes", "error", err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		close(s.fetchDone)
		s.fetchDone = nil
	}()
	return s.fetchDone
}

func (s *keySource) fetchKeySet() error {
	response, err := s.client.Get(s.url)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return urlErr.Err // omits the URL, whose query may contain a secret
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", response.StatusCode)
	}
	document, err := io.ReadAll(io.LimitReader(response.Body, maxKeySetSize+1))
	if err != nil || len(document) > 0 && bytes.Equal(document, s.current.Load().document) {
		return err // keeps the current set and its token cache
	}
	set, err := parseKeySet(document)
	if err == nil {
		s.current.Store(set)
	}
	return err
}

func parseKeySet(document []byte) (*keySet, error) {
	if len(document) > maxKeySetSize {
		return nil, errors.New("the key set is larger than 1 MiB")
	}
	var jwks struct{ Keys []json.RawMessage }
	if json.Unmarshal(document, &jwks) != nil || jwks.Keys == nil {
		return nil, errors.New(`the key set is not JSON with a "keys" array; jwks_url must be the jwks_uri in the issuer's OpenID configuration`)
	}
	set := &keySet{document: document}
	for _, entry := range jwks.Keys {
		// Ignore keys of an unsupported type (RFC 7517, section 5).
		var key jose.JSONWebKey
		if key.UnmarshalJSON(entry) == nil && key.IsPublic() {
			set.keys = append(set.keys, key)
		}
	}
	if len(set.keys) == 0 {
		return nil, errors.New("the key set contains no public key")
	}
	return set, nil
}
