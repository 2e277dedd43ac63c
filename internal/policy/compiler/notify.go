package compiler

import (
	"encoding/base64"
	"math"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

const (
	maxShareCount = 20
	// minSigningKeyBytes is the minimum that the Standard Webhooks specification recommends.
	minSigningKeyBytes = 24
	secretPrefix       = "whsec_"
	secretHint         = `generate one with: echo "whsec_$(openssl rand -base64 32)"`
)

var shareSyntax = regexp.MustCompile(`^(\d+(?:\.\d\d?)?) ?%$`)

// compileNotify returns the "notify" at n, or nil if it is absent.
func (c *compiler) compileNotify(n yamlfile.Node) *policy.Notify {
	if !n.Present() {
		return nil
	}
	fields := n.Fields("at", "url", "secret")
	return &policy.Notify{
		Shares:     readShares(config.RequireField(n, fields, "at", "[80%, 100%]")),
		URL:        readWebhookURL(config.RequireField(n, fields, "url", "https://example.com/hook")),
		SigningKey: c.readSigningKey(config.RequireField(n, fields, "secret", "${HOOK_SECRET}")),
	}
}

func readShares(n yamlfile.Node) (shares []policy.Share) {
	for _, item := range n.NonEmptyItems() {
		var percent float64
		if parts := shareSyntax.FindStringSubmatch(item.NonEmptyString()); parts != nil {
			percent, _ = strconv.ParseFloat(parts[1], 64)
		}
		switch share := policy.Share(math.Round(percent * 100)); {
		case percent == 0 || percent > policy.MaxShare.Percent():
			item.ReportInvalid("is not a share of the quota; write a percentage from 0.01%% to %v, such as 80%%", policy.MaxShare)
		case slices.Contains(shares, share):
			item.ReportInvalid("is in the list twice; keep one")
		default:
			shares = append(shares, share)
		}
	}
	if len(shares) > maxShareCount {
		n.Errorf("the list has %d shares; the maximum is %d", len(shares), maxShareCount)
	}
	slices.Sort(shares)
	return shares
}

func readWebhookURL(n yamlfile.Node) *url.URL {
	u, err := url.Parse(n.NonEmptyString())
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		n.Errorf("the value is not an http or https URL; write one such as https://example.com/hook") // it may contain a credential
		return new(url.URL)
	}
	return u
}

// readSigningKey decodes a secret as the Standard Webhooks libraries do. Those reject a secret that
// is not base64, which a receiver can therefore use only as raw bytes.
func (c *compiler) readSigningKey(n yamlfile.Node) []byte {
	secret := n.NonEmptyString()
	encoded, hasPrefix := strings.CutPrefix(secret, secretPrefix)
	key, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		key = []byte(secret)
	}
	switch {
	case hasPrefix && (err != nil || len(key) == 0):
		n.Errorf("the text after %s is not padded base64; %s", secretPrefix, secretHint)
	case secret != "" && len(key) < minSigningKeyBytes:
		c.addWarningf(n, "the secret has %d bytes, and fewer than %d can be guessed; %s", len(key), minSigningKeyBytes, secretHint)
	}
	return key
}
