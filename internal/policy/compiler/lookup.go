package compiler

import (
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

const maxLookupBytes = 32 << 20

// lookupResults has the distinct values of a lookup, keyed by their lower-case form.
type lookupResults map[string][]string

func newLookupResults(values []string) lookupResults {
	results := make(lookupResults)
	for _, value := range values {
		results[strings.ToLower(value)] = append(results[strings.ToLower(value)], value)
	}
	return results
}

// A lookupTable is the content of a "lookup". Its keys are often credentials, so problem
// messages never quote a key.
type lookupTable struct {
	spec            policy.AttributeSpec
	exact, prefixes map[string]string
	// hasText and hasRecords are the kind of its values. An empty map has neither.
	hasText, hasRecords bool
	fieldPaths          map[string]bool // of every record
}

// compileLookupAttribute adds the attribute name, whose lookup is the map at n or the file that n names.
func (c *compiler) compileLookupAttribute(name string, spec policy.AttributeSpec, n yamlfile.Node) (a *policy.Attribute) {
	t := &lookupTable{spec: spec, exact: make(map[string]string), prefixes: make(map[string]string), fieldPaths: make(map[string]bool)}
	if n.IsMap() {
		c.readLookupMap(t, n)
	} else {
		c.readLookupFile(t, n)
	}
	if spec.Lookup = policy.NewLookup(t.exact, t.prefixes); t.hasText {
		a = c.builder.AddDeclaredAttribute(name, spec)
	} else {
		a = c.builder.AddRecordAttribute(name, spec, 0)
	}
	if c.lookupTables[a] = t; !t.hasRecords {
		c.lookupResults[a] = newLookupResults(a.ListLookupResults())
	}
	return a
}

func (c *compiler) readLookupMap(t *lookupTable, n yamlfile.Node) {
	for i, entry := range n.Entries() {
		value := entry.RedactName()
		if i == 0 {
			t.hasText, t.hasRecords = !value.IsMap(), value.IsMap()
		}
		switch {
		case value.IsMap() != t.hasRecords:
			value.Errorf("the lookup mixes records and single values; give every key the same kind as the first")
		case t.hasRecords:
			c.addLookupEntry(t, entry.Key, t.readRecord(value))
		default:
			c.addLookupEntry(t, entry.Key, value.NonEmptyString())
		}
	}
}

func (c *compiler) addLookupEntry(t *lookupTable, keyNode yamlfile.Node, value string) {
	key := t.spec.From[0].NormalizeValue(keyNode.NonEmptyString())
	if t.spec.From[0].Name() == "ip" && !strings.HasSuffix(key, "*") {
		key = c.readClientAddress(keyNode)
	} else if t.spec.Lowercase {
		key = strings.ToLower(key)
	}
	if keyNode.Source() == "default" {
		c.addWarningf(keyNode, "in a lookup, default is a key like any other; for every other value write \"*\"")
	}
	entries := t.exact
	key, isPrefix := strings.CutSuffix(key, "*")
	if isPrefix {
		entries = t.prefixes
	}
	if existing, ok := entries[key]; ok && existing != value {
		keyNode.Errorf("another key is equal to this one after normalization, and has a different value; keep one")
	}
	if strings.Contains(key, "*") {
		keyNode.Errorf("a key can have * only at its end")
	}
	entries[key] = value
}

// checkLookupResult adds a warning if a has a lookup that never returns value, or
// returns it in a different letter case.
func (c *compiler) checkLookupResult(a *policy.Attribute, value string, n yamlfile.Node) {
	results := c.lookupResults[a]
	if results == nil {
		return
	}
	variants := results[strings.ToLower(value)]
	if i := slices.IndexFunc(variants, func(variant string) bool { return variant != value }); i >= 0 {
		c.addWarningf(n, "the lookup of %s gives %q, which does not match %q; use the same letter case", a.Name(), variants[i], value)
	} else if variants == nil {
		c.addWarningf(n, "the lookup of %s never gives %q, so this never matches", a.Name(), value)
	}
}

func (c *compiler) readLookupFile(t *lookupTable, n yamlfile.Node) {
	path := config.ReadFilePath(n, c.options.BaseDirectory)
	data, err := yamlfile.Read(path, maxLookupBytes)
	if err != nil {
		n.Errorf("%v; give a map, or the name of a YAML, JSON or CSV file in the policy's directory", err)
		return
	}
	c.result.Paths = append(c.result.Paths, path)
	c.hash.Write(data)
	if slices.Contains([]string{".csv", ".tsv"}, strings.ToLower(filepath.Ext(path))) {
		file := yamlfile.New(path)
		c.readCSV(t, file, data)
		c.file.AddProblems(file.Problems())
		return
	}
	file, err := yamlfile.Parse(path, data, maxLookupBytes)
	if problems, ok := errors.AsType[yamlfile.Problems](err); ok {
		c.file.AddProblems(problems)
		return
	}
	if root := file.Root(); !root.IsMap() && !root.IsList() {
		root.Errorf("expected a map, found a single value; write each line as \"key: value\", or give a CSV file a name that ends in .csv")
	}
	c.readLookupMap(t, file.Root())
	c.file.AddProblems(file.Problems())
}
