package compiler

import (
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/urlpath"
)

// compileCondition compiles "when" or, if isExemption is set, "unless".
func (c *compiler) compileCondition(n yamlfile.Node, isExemption bool) (condition policy.Condition) {
	for _, item := range n.NonEmptyItems() {
		condition = append(condition, c.compileClause(item, isExemption))
	}
	return condition
}

func (c *compiler) compileClause(n yamlfile.Node, isExemption bool) policy.Clause {
	entries := n.Entries()
	if len(entries) == 0 {
		n.Errorf("the condition is empty; add a test such as \"path: /login\", or remove it")
	}
	var (
		terms               []policy.Term
		pathNode, exactNode yamlfile.Node
	)
	for _, entry := range entries {
		switch entry.Name {
		case "path":
			pathNode = entry.Value
		case "exact":
			exactNode = entry.Value
		case "ip":
			networks := config.ReadNetworks(entry.Value.NonEmptyItems())
			if networks == nil {
				entry.Value.Errorf("the value is empty; give an address or a range such as 10.0.0.0/8")
			}
			terms = append(terms, policy.NewNetworkTerm(networks))
		case "has":
			var attributes []*policy.Attribute
			for _, item := range entry.Value.NonEmptyItems() {
				attributes = append(attributes, c.resolveAttributeOrRecord(item.NonEmptyString(), item))
			}
			terms = append(terms, policy.NewPresenceTerm(attributes))
		default:
			terms = append(terms, c.compileValueTerm(c.resolveAttribute(entry.Name, entry.Key), entry.Value))
		}
	}
	if pathNode.Present() {
		var patterns []*urlpath.Pattern
		for _, item := range pathNode.NonEmptyItems() {
			patterns = append(patterns, c.compilePattern(item, item.NonEmptyString(), exactNode.Bool(false), isExemption))
		}
		terms = slices.Insert(terms, 0, policy.NewPathTerm(patterns...))
	} else {
		exactNode.Errorf("exact requires a path; add one, or remove it")
	}
	return policy.NewClause(terms)
}

func (c *compiler) compileValueTerm(a *policy.Attribute, n yamlfile.Node) policy.Term {
	var values, aliases []string
	for _, item := range n.NonEmptyItems() {
		value := c.compileValue(a, item)
		values, aliases = append(values, value), append(aliases, findValueAlias(a, value, item))
	}
	return policy.NewValueTerm(a, values, aliases)
}

// findValueAlias returns the second value that value matches: HEAD for GET, and the
// JSON encoding of a YAML value such as True or 1.0. It returns value if there is none.
func findValueAlias(a *policy.Attribute, value string, n yamlfile.Node) string {
	switch namespace := a.Namespace(); {
	case namespace == "method" && value == http.MethodGet:
		return http.MethodHead
	case (namespace == "body" || namespace == "jwt" || a.IsRecordField()) && n.IsBoolOrFloat():
		return string(n.JSON())
	}
	return value
}

var commonMethods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}

// compileValue validates and normalizes the value at n for comparison with a.
func (c *compiler) compileValue(a *policy.Attribute, n yamlfile.Node) string {
	value := a.NormalizeValue(n.NonEmptyString())
	switch a.Name() {
	case "route":
		return c.compilePattern(n, value, false, false).Name
	case "method":
		if !policy.IsHTTPToken(value) || strings.ContainsAny(value, "*|") {
			n.ReportInvalid("is not a method; write one such as POST, or a list such as [PUT, POST]")
		} else if suggestion := suggest.FindClosest(value, commonMethods); suggestion != "" && suggestion != value {
			c.addWarningf(n, "%q is an unusual method; did you mean %s?", value, suggestion)
		}
	case "host":
		isUnbracketedIPv6 := strings.Contains(value, ":") && !strings.HasPrefix(value, "[")
		if value == "" || isUnbracketedIPv6 || strings.ContainsAny(strings.TrimPrefix(value, "*."), "*/, ") || strings.Contains(n.NonEmptyString(), "://") {
			n.ReportInvalid("is not a host; write one such as api.example.com, \"*.example.com\" or \"[::1]\"")
		}
	case "ip":
		return c.readClientAddress(n)
	}
	c.checkLookupResult(a, value, n)
	return value
}
