// Package jwtauth verifies JSON Web Tokens against a shared secret or a rotating key set.
//
// Only signature verification is cached, per key set. The issuer, audience and
// validity period are checked on every call.
package jwtauth

import (
	"crypto/sha256"
	"encoding/json"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/weir/weir/internal/config"
)

const (
	maxTokenSize    = 16 << 10
	maxCachedTokens = 50_000
	clockSkewLeeway = 30 * time.Second
)

var (
	// HMAC is excluded for a JWKS, whose public keys must never be used as shared secrets.
	publicKeyAlgorithms = []jose.SignatureAlgorithm{
		jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
	}
	secretAlgorithms = []jose.SignatureAlgorithm{jose.HS256, jose.HS384, jose.HS512}
)

// A Verifier verifies tokens and caches the valid ones. It is safe for concurrent use
// and does not need to be closed.
type Verifier struct {
	settings config.JWT
	source   *keySource
}

// A keySet holds the fetched keys and a cache of the tokens verified with them. The
// cache is replaced with the set, so tokens signed with a revoked key become invalid.
type keySet struct {
	document []byte
	keys     []jose.JSONWebKey

	mu         sync.RWMutex
	tokenCache map[[sha256.Size]byte]*tokenClaims
}

type tokenClaims struct {
	registeredClaims jwt.Claims
	payload          string
}

// NewVerifier returns a verifier that fetches keys on first use.
func NewVerifier(settings config.JWT, log *slog.Logger) *Verifier {
	v := &Verifier{settings: settings, source: newKeySource(settings.JWKSURL, log)}
	if settings.Secret != "" {
		v.source.current.Store(&keySet{keys: []jose.JSONWebKey{{Key: []byte(settings.Secret)}}})
	}
	return v
}

// Claims returns the claims of token as JSON, or "" if token is invalid.
func (v *Verifier) Claims(token string) string {
	if len(token) > maxTokenSize {
		return ""
	}
	now := time.Now()
	set, digest := v.source.getKeySet(now), sha256.Sum256([]byte(token))
	set.mu.RLock()
	c, cached := set.tokenCache[digest]
	set.mu.RUnlock()
	if !cached {
		if c, set = v.verifySignature(token, set); c == nil {
			return ""
		}
		set.cacheClaims(digest, c)
	}
	expected := jwt.Expected{Issuer: v.settings.Issuer, AnyAudience: v.settings.Audiences, Time: now}
	if c.registeredClaims.ValidateWithLeeway(expected, clockSkewLeeway) != nil {
		return ""
	}
	return c.payload
}

// verifySignature returns the token's claims and the key set that verified it, which is
// newer than set if the key ID was unknown. The claims are nil if token is invalid.
func (v *Verifier) verifySignature(token string, set *keySet) (*tokenClaims, *keySet) {
	algorithms := publicKeyAlgorithms
	if v.settings.Secret != "" {
		algorithms = secretAlgorithms
	}
	signedToken, err := jose.ParseSignedCompact(token, algorithms)
	if err != nil {
		return nil, nil
	}
	header := signedToken.Signatures[0].Header
	matchesKeyID := func(key jose.JSONWebKey) bool {
		return key.KeyID == "" || header.KeyID == "" || key.KeyID == header.KeyID
	}
	if !slices.ContainsFunc(set.keys, matchesKeyID) {
		set = v.source.refreshKeySet()
	}
	for _, key := range set.keys {
		if !matchesKeyID(key) || key.Use == "enc" || key.Algorithm != "" && key.Algorithm != header.Algorithm {
			continue
		}
		if payload, err := signedToken.Verify(key); err == nil {
			return parseClaims(payload), set
		}
	}
	return nil, nil
}

// parseClaims returns nil if a validated claim has the wrong type.
func parseClaims(payload []byte) *tokenClaims {
	var parsed struct {
		jwt.Claims
		// sub and jti are not validated, and many issuers encode them as numbers.
		Subject any `json:"sub"`
		ID      any `json:"jti"`
	}
	if json.Unmarshal(payload, &parsed) != nil {
		return nil
	}
	return &tokenClaims{registeredClaims: parsed.Claims, payload: string(payload)}
}

func (s *keySet) cacheClaims(digest [sha256.Size]byte, c *tokenClaims) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tokenCache == nil {
		s.tokenCache = make(map[[sha256.Size]byte]*tokenClaims)
	}
	if len(s.tokenCache) >= maxCachedTokens {
		for evictedDigest := range s.tokenCache {
			delete(s.tokenCache, evictedDigest)
			break
		}
	}
	s.tokenCache[digest] = c
}
