package policy

import (
	"net/url"
	"strconv"

	"github.com/weir/weir/store"
)

// A Share is a fraction of a quota, in hundredths of a percent.
type Share int64

const (
	// FullShare is the whole quota.
	FullShare Share = 100 * 100
	// MaxShare bounds a threshold. Usage can exceed a quota in shadow mode, or by a settlement.
	MaxShare = 10 * FullShare
)

// Percent returns the share as a percentage.
func (s Share) Percent() float64 { return float64(s) / 100 }

func (s Share) String() string { return strconv.FormatFloat(s.Percent(), 'f', -1, 64) + "%" }

// Notify is the "notify" of a limit.
type Notify struct {
	// Shares are distinct and in ascending order.
	Shares []Share
	// URL may contain a credential, so only its host is displayed.
	URL *url.URL
	// SigningKey is the decoded secret.
	SigningKey []byte
}

// ListReachedShares returns the shares of quota that used has reached.
func (n *Notify) ListReachedShares(used, quota int64) []Share {
	if used == 0 || quota == store.NoQuota {
		return nil
	}
	for i, share := range n.Shares {
		if used*int64(FullShare) < quota*int64(share) { // used is at most 2⁴⁷, so neither overflows
			return n.Shares[:i]
		}
	}
	return n.Shares
}

func (n *Notify) String() string {
	return "sends a webhook to " + n.URL.Host + " when a key's settled usage reaches " + joinFormatted(n.Shares, " and ", Share.String)
}
