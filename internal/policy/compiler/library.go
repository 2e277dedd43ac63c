package compiler

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

// DefaultLimitName is the name of an unnamed limit that is defined outside a file.
const DefaultLimitName = "per-client"

// CompileLimits returns a policy that applies limits to each value of the attribute key.
// If key is not a built-in attribute, the caller of each evaluation supplies it. Limits
// with the same name become one limit with several rates.
func CompileLimits(key string, limits ...weir.Limit) (*File, error) {
	if len(limits) == 0 {
		return nil, errors.New("policy: no limits were given")
	}
	c := newCompiler(yamlfile.New("policy"), ".", nil)
	extractor := c.compileLibraryKey(key)
	for _, limit := range limits {
		limit.Name = cmp.Or(limit.Name, DefaultLimitName)
		l := c.result.Limit(limit.Name)
		if l == nil {
			l, _ = c.builder.AddLimit(&policy.LimitSpec{ // an empty rate set always compiles
				Name: limit.Name, Key: extractor, Rates: policy.NewFixedSelector(policy.NewRateSet()),
				Refusal: policy.NewDefaultRefusal(), Headers: true,
			})
		}
		if err := c.builder.AddQuota(l, limit); err != nil {
			return nil, fmt.Errorf("policy: limit %s: %w", limit.Name, err)
		}
	}
	return c.compileFile()
}

// compileLibraryKey compiles name as if it were the "key" field of a file.
func (c *compiler) compileLibraryKey(name string) *policy.KeyExtractor {
	file := yamlfile.New("policy")
	file.Set("the key", []string{"key"}, name)
	if nameSyntax.FindString(name) == name && !slices.Contains(reservedNames, name) {
		file.Set("the key", []string{"attributes", name, "show"}, "false")
	}
	fields := file.Root().Fields("key", "attributes")
	c.declareAttributes(fields["attributes"])
	extractor := c.compileKey(fields["key"])
	c.file.AddProblems(file.Problems())
	return extractor
}
