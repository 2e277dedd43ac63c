package compiler

import (
	"cmp"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// A selectorCompiler compiles one kind of selector of the current limit.
type selectorCompiler[T any] struct {
	*compiler
	kind policy.SelectorKind[T]
	// example is a valid fixed value, for error messages.
	example string
	// subject names the value in warnings. It is "limit" if empty.
	subject string
	// compileLeaf compiles a fixed value.
	compileLeaf func(yamlfile.Node) T
}

func (s selectorCompiler[T]) compileSelector(n yamlfile.Node) *policy.Selector[T] {
	if n.IsMap() {
		entries := n.Entries()
		for _, entry := range entries {
			if entry.Name == "by" {
				return s.compileTable(n, entries, s.addDependency(entry.Value), s.compileSelector)
			}
			if entry.Name == "from" {
				return s.compileAttributeSelector(n)
			}
		}
		n.Errorf("a table needs \"by: ATTRIBUTE\" or \"from: ATTRIBUTE\"; add one")
	}
	return policy.NewFixedSelector(s.compileLeaf(n))
}

// addDependency compiles the attribute at n, and records that the current limit reads it.
func (c *compiler) addDependency(n yamlfile.Node) *policy.Attribute {
	a, spec := c.compileAttribute(n), &c.currentLimit.spec
	spec.SelectorAttributes = append(spec.SelectorAttributes, a)
	return a
}

func (s selectorCompiler[T]) compileTable(
	n yamlfile.Node, entries []yamlfile.Entry, attribute *policy.Attribute, compileCase func(yamlfile.Node) *policy.Selector[T],
) *policy.Selector[T] {
	if attribute.Name() == "path" { // as in a condition, a path also matches its subpaths
		attribute = s.resolveAttribute("route", n)
	}
	var (
		cases    []policy.TableCase[T]
		fallback *policy.Selector[T]
	)
	seenValues := make(map[string]bool)
	for _, entry := range entries {
		switch entry.Name {
		case "by":
		case "default":
			fallback = compileCase(entry.Value)
		default:
			value := s.compileValue(attribute, entry.Key)
			if seenValues[value] {
				entry.Key.Errorf("this case is the same as an earlier one; keep one")
			}
			seenValues[value] = true
			if attribute.RedactValue(value) != value {
				entry.Value = entry.RedactName()
			}
			cases = append(cases, policy.TableCase[T]{Value: value, Selector: compileCase(entry.Value), Alias: findValueAlias(attribute, value, entry.Key)})
		}
	}
	if fallback == nil {
		n.Errorf("the table has no default; add one such as \"default: %s\"", s.example)
		fallback = new(policy.Selector[T])
	}
	return s.kind.NewTableSelector(attribute, cases, fallback)
}

func (s selectorCompiler[T]) compileAttributeSelector(n yamlfile.Node) *policy.Selector[T] {
	fields := n.Fields("from", "default", "per")
	attribute, divisor := s.addDependency(fields["from"]), fields["per"].Int(1, store.MaxUnits, 1)
	if attribute.IsClientControlled() {
		s.addWarningf(fields["from"], "the client controls %s, and so its own %s; read it from a token, a lookup or a trusted header", attribute.Name(), cmp.Or(s.subject, "limit"))
	}
	fallback := s.compileSelector(config.RequireField(n, fields, "default", s.example))
	return s.kind.NewAttributeSelector(attribute, divisor, fallback)
}
