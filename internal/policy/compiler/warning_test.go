package compiler_test

import (
	"strings"
	"testing"
)

func TestWarningForLongPeriodOnClientChosenKey(t *testing.T) {
	const header = `
jwt: {secret: long-enough-for-a-secret-0123456789}
trusted_proxies: [10.0.0.0/8]
attributes:
  api-key: {from: [headers.K, query.k]}
  plan: {from: api-key, lookup: {a: gold}}
  tier: {from: api-key, lookup: {a: gold, "*": free}}
  user: {from: headers.U, trusted: true}
limits:
  a: `
	for limit, expected := range map[string]bool{
		"{key: headers.K, rate: 100/month}":                                                  true,
		"{key: query.k, rate: [1/s, 100/day]}":                                               true,
		"{key: host, rate: unlimited, meter: true}":                                          true,
		"{key: cookies.k, rate: 100/24h, mode: shadow}":                                      true,
		"{key: [jwt.sub, body.k], rate: 100/week}":                                           true,
		"{key: api-key, rate: 100/day, when: {has: tier}}":                                   true,
		"{key: api-key, rate: 100/day, when: {tier: free}}":                                  true,
		"{key: api-key, rate: 100/day, when: [{has: plan}, {path: /}]}":                      true,
		"{key: headers.Other, rate: 100/day, when: {has: plan}}":                             true,
		"{key: host, rate: 100/day, when: {host: '*.example.com'}}":                          true,
		"{key: api-key, rate: {by: plan, gold: 1/s, default: 9/day}}":                        true,
		"{key: api-key, rate: 9/day}\n  b: {unless: {has: plan}, rate: 1/s}":                 true,
		"{key: api-key, rate: 9/day}\n  b: {when: {path: /a}, unless: {has: plan}, rate: 0}": true,

		"{key: headers.K, rate: 100/23h}":                                  false,
		"{key: headers.K, concurrent: 1}":                                  false,
		"{key: headers.K, rate: 100/day, mode: off}":                       false,
		"{key: [ip, jwt.sub, plan, user], rate: 100/month}":                false,
		"{key: api-key, rate: 100/day, when: {has: plan}}":                 false,
		"{key: headers.K, rate: 100/day, when: {tier: gold}}":              false,
		"{key: query.v, rate: 100/day, when: {query.v: [1, 2]}}":           false,
		"{key: headers.K, rate: 100/day, when: {ip: 10.0.0.0/8}}":          false,
		"{key: api-key, rate: {by: plan, gold: 9/day, default: 1/s}}":      false,
		"{key: api-key, rate: 9/day}\n  b: {unless: {has: plan}, rate: 0}": false,
	} {
		if warnings := parsePolicy(t, header+limit).Warnings.Error(); strings.Contains(warnings, "can fill the store") != expected {
			t.Errorf("%s: warnings are %q, expected one about the store: %t", limit, warnings, expected)
		}
	}
}
