package policy

import (
	"fmt"
	"maps"
	"slices"

	"github.com/weir/weir/internal/config/suggest"
)

// An AttributeValue is a caller-supplied value for an entry of "attributes".
// For a lookup that returns records, it is a field such as "account.plan", the value to
// look up, or the whole record.
type AttributeValue struct {
	Name, Value string
	// IsObject is set if Value is a record in JSON.
	IsObject bool
}

// AttributesFromMap converts a map from attribute name to value into a list.
func AttributesFromMap(values map[string]string) []AttributeValue {
	list := make([]AttributeValue, 0, len(values))
	for name, value := range values {
		list = append(list, AttributeValue{Name: name, Value: value})
	}
	return list
}

// HasAttribute reports whether name is one of the policy's "attributes" or a field of
// one, which a caller may supply.
func (p *Policy) HasAttribute(name string) bool {
	r, _ := p.findRecordAttribute(name)
	return r != nil || p.findDeclaredAttribute(name) != nil
}

func (p *Policy) findDeclaredAttribute(name string) *Attribute {
	if a := p.attributes[name]; a != nil && a.declared {
		return a
	}
	return nil
}

// applySuppliedAttributes caches Input.Attributes. An undeclared name is an error,
// because a misspelled key attribute would otherwise be silently absent.
func (e *Evaluation) applySuppliedAttributes() error {
	for _, supplied := range e.input.Attributes {
		if r, fieldPath := e.policy.findRecordAttribute(supplied.Name); r != nil {
			if err := e.applySuppliedRecord(r, fieldPath, supplied); err != nil {
				return err
			}
			continue
		}
		switch a := e.policy.findDeclaredAttribute(supplied.Name); {
		case a == nil:
			return e.policy.newUnknownAttributeError(supplied.Name)
		case supplied.IsObject:
			return newNotStringError(supplied.Name)
		default:
			e.supplyValue(a, a.NormalizeValue(supplied.Value))
		}
	}
	return nil
}

// supplyValue sets a's value for every limit. An empty value restores a's own sources.
func (e *Evaluation) supplyValue(a *Attribute, value string) {
	if value == "" {
		e.cache[a.id] = cacheEntry{}
		return
	}
	e.cacheValue(a.id, value, nil)
	e.cache[a.id].supplied = true
}

func newNotStringError(name string) error {
	return fmt.Errorf("attributes.%.80s must be a string", name)
}

func (p *Policy) newUnknownAttributeError(name string) error {
	declaredNames := slices.DeleteFunc(slices.Sorted(maps.Keys(p.attributes)), func(name string) bool { return !p.HasAttribute(name) })
	if len(declaredNames) == 0 {
		return fmt.Errorf("unknown attribute %.80q; the policy has none under \"attributes\"", name)
	}
	return fmt.Errorf("unknown attribute %.80q; %s", name, suggest.FormatHint(name, declaredNames))
}
