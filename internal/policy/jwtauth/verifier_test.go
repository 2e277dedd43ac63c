package jwtauth

import (
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/testutil"
)

// A fakeIssuer serves a JWKS without a network, so that it works inside synctest.
type fakeIssuer struct {
	keys       atomic.Pointer[[]byte] // nil simulates an outage
	fetchCount atomic.Int32
}

func (i *fakeIssuer) RoundTrip(*http.Request) (*http.Response, error) {
	i.fetchCount.Add(1)
	w := httptest.NewRecorder()
	if keys := i.keys.Load(); keys != nil {
		_, _ = w.Write(*keys)
	} else {
		w.WriteHeader(http.StatusBadGateway)
	}
	return w.Result(), nil
}

func (i *fakeIssuer) publishKeys(ids ...string) {
	keys := []any{map[string]string{"kty": "unsupported"}}
	for _, id := range ids {
		keys = append(keys, jose.JSONWebKey{KeyID: id, Key: derivePrivateKey(id).Public()})
	}
	document, _ := json.Marshal(map[string]any{"keys": keys})
	i.keys.Store(&document)
}

func derivePrivateKey(id string) ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed([]byte(strings.Repeat(id, ed25519.SeedSize)))
}

func newTestVerifier(i *fakeIssuer) *Verifier {
	v := NewVerifier(config.JWT{JWKSURL: "https://id.example/keys", Issuer: "id", Audiences: []string{"api"}}, testutil.DiscardLogger)
	v.source.client.Transport = i
	return v
}

func newValidClaims() jwt.Claims {
	return jwt.Claims{Subject: "ada", Issuer: "id", Audience: []string{"api"}, Expiry: jwt.NewNumericDate(time.Now().Add(time.Hour))}
}

func signToken(t *testing.T, algorithm jose.SignatureAlgorithm, id string, key, claims any) string {
	t.Helper()
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: jose.JSONWebKey{KeyID: id, Key: key}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	token, err := jwt.Signed(signer).Claims(claims).Serialize()
	if err != nil {
		t.Fatal(err)
	}
	return token
}

func TestClaimsRejectsInvalidTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var i fakeIssuer
		i.publishKeys("a")
		v := newTestVerifier(&i)
		signModified := func(modifyClaims func(*jwt.Claims)) string {
			claims := newValidClaims()
			modifyClaims(&claims)
			return signToken(t, jose.EdDSA, "a", derivePrivateKey("a"), claims)
		}
		validToken := signModified(func(*jwt.Claims) {})
		if actual := v.Claims(validToken); !strings.Contains(actual, `"sub":"ada"`) {
			t.Fatalf("got %q", actual)
		}
		for name, token := range map[string]string{
			"not a token":      "sk_live_1",
			"another issuer":   signModified(func(c *jwt.Claims) { c.Issuer = "other" }),
			"another audience": signModified(func(c *jwt.Claims) { c.Audience = []string{"other"} }),
			"not yet valid":    signModified(func(c *jwt.Claims) { c.NotBefore = c.Expiry }),
			"another key":      signToken(t, jose.EdDSA, "a", derivePrivateKey("b"), newValidClaims()),
			"public as secret": signToken(t, jose.HS256, "a", []byte(derivePrivateKey("a").Public().(ed25519.PublicKey)), newValidClaims()),
			"unsigned":         base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + strings.Split(validToken, ".")[1] + ".",
		} {
			if actual := v.Claims(token); actual != "" {
				t.Errorf("%s: got %s", name, actual)
			}
		}
		if time.Sleep(time.Hour + time.Minute); v.Claims(validToken) != "" {
			t.Error("a cached token was accepted after its expiry")
		}
	})
}

func TestKeyRotation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var i fakeIssuer
		v := newTestVerifier(&i)
		isAccepted := func(id string) bool {
			return v.Claims(signToken(t, jose.EdDSA, id, derivePrivateKey(id), newValidClaims())) != ""
		}
		if isAccepted("a") {
			t.Error("a token was accepted without a key set")
		}
		if i.publishKeys("a"); !isAccepted("a") {
			t.Error("expected key a to be accepted after the issuer recovered")
		}
		if i.publishKeys("a", "b"); !isAccepted("b") {
			t.Error("expected new key b to be accepted immediately")
		}
		triggerRefresh := func() {
			time.Sleep(refreshInterval)
			isAccepted("b")
			synctest.Wait()
		}
		i.keys.Store(nil)
		if triggerRefresh(); !isAccepted("a") {
			t.Error("expected key a to stay valid during the issuer outage")
		}
		i.publishKeys("b")
		if triggerRefresh(); isAccepted("a") || !isAccepted("b") {
			t.Error("expected revoked key a to be rejected and key b to be accepted")
		}
		initialFetchCount := i.fetchCount.Load()
		for range 100 {
			isAccepted("z")
		}
		if actual := i.fetchCount.Load() - initialFetchCount; actual > 5 {
			t.Errorf("unknown key IDs caused %d fetches", actual)
		}
	})
}

func TestInvalidKeySetErrorMessages(t *testing.T) {
	for document, expected := range map[string]string{
		"<!doctype html>": "jwks_uri",
		`{"issuer":"id","jwks_uri":"https://id.example/keys"}`: "jwks_uri",
		`{"keys":[]}`: "no public key",
		`{"keys":[]}` + strings.Repeat(" ", maxKeySetSize): "larger than 1 MiB",
	} {
		var i fakeIssuer
		i.keys.Store(new([]byte(document)))
		if err := newTestVerifier(&i).source.fetchKeySet(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%.40s: got %v, expected %s", document, err, expected)
		}
	}
}

func TestSharedSecretVerification(t *testing.T) {
	secret := strings.Repeat("s", 32)
	v := NewVerifier(config.JWT{Secret: secret}, testutil.DiscardLogger)
	if v.Claims(signToken(t, jose.HS256, "", []byte(secret), newValidClaims())) == "" || v.Claims(signToken(t, jose.HS256, "", []byte(secret+"x"), newValidClaims())) != "" {
		t.Error("expected only the configured secret to be accepted")
	}
}

func TestOnlyValidatedClaimsAreTypeChecked(t *testing.T) {
	secret := strings.Repeat("s", 32)
	v := NewVerifier(config.JWT{Secret: secret}, testutil.DiscardLogger)
	for name, valid := range map[string]bool{"sub": true, "jti": true, "aud": false} {
		if actual := v.Claims(signToken(t, jose.HS256, "", []byte(secret), map[string]any{name: 42})); (actual != "") != valid {
			t.Errorf("with a number as %s, got %q", name, actual)
		}
	}
}
