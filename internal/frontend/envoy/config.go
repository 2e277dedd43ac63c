package envoy

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
)

const (
	maxFileSize       = 16 << 20
	maxDirectoryDepth = 8
)

// A Config holds the rules of envoyproxy/ratelimit's YAML files. It is immutable.
type Config struct {
	// Hash is the same for configurations with the same text and settings.
	Hash string
	// Warnings lists the fields that have no effect at their level.
	Warnings yamlfile.Problems

	settings config.Envoy
	domains  map[string]*node
	rules    []*rule
}

// ListFiles returns the files that [Load] reads for path: the file itself, or every file
// under the directory. It skips names that start with ".", since a mounted ConfigMap exposes
// each file at two paths.
func ListFiles(path string) ([]string, error) { return appendFiles(nil, path, 0) }

func appendFiles(files []string, path string, depth int) ([]string, error) {
	switch info, err := os.Stat(path); {
	case err != nil:
		return files, err
	case !info.IsDir():
		return append(files, path), nil
	case depth > maxDirectoryDepth:
		return files, fmt.Errorf("%s: directories nest more than %d deep", path, maxDirectoryDepth)
	}
	entries, err := os.ReadDir(path)
	for _, entry := range entries {
		if err == nil && !strings.HasPrefix(entry.Name(), ".") {
			files, err = appendFiles(files, filepath.Join(path, entry.Name()), depth+1)
		}
	}
	return files, err
}

// Equal reports whether two configurations, either of which may be nil, are the same.
func (c *Config) Equal(other *Config) bool {
	return c == other || c != nil && other != nil && c.Hash == other.Hash
}

// Load reads the files at settings.Config, and returns nil if settings.Config is empty. If
// the files are readable but invalid, the error is [yamlfile.Problems].
func Load(settings config.Envoy) (*Config, error) {
	if settings.Config == "" {
		return nil, nil
	}
	paths, err := ListFiles(settings.Config)
	if err != nil {
		return nil, fmt.Errorf("the Envoy configuration: %w", err)
	}
	if len(paths) == 0 {
		return nil, fmt.Errorf("the Envoy configuration: %s has no files", settings.Config)
	}
	c, hash := &Config{settings: settings, domains: make(map[string]*node)}, sha256.New()
	fmt.Fprintln(hash, settings)
	var problems yamlfile.Problems
	for _, path := range paths {
		data, err := yamlfile.Read(path, maxFileSize)
		if err != nil {
			return nil, fmt.Errorf("the Envoy configuration: %w", err)
		}
		hash.Write(data)
		file, err := yamlfile.Parse(path, data, maxFileSize)
		if found, failed := errors.AsType[yamlfile.Problems](err); failed {
			problems = append(problems, found...)
			continue
		}
		c.addDomain(path, file.Root())
		problems = append(problems, file.Problems()...)
	}
	if problems != nil {
		return nil, problems
	}
	c.Hash = fmt.Sprintf("%x", hash.Sum(nil)[:6])
	return c, nil
}

var (
	rootFields       = []string{"domain", "descriptors"}
	descriptorFields = []string{
		"key", "value", "rate_limit", "descriptors", "shadow_mode", "quota_mode", "share_threshold",
		"detailed_metric", "value_to_metric", "metadata",
	}
	limitFields = []string{"unit", "unit_multiplier", "requests_per_unit", "unlimited", "name", "replaces", "algorithm"}
	allFields   = slices.Concat(rootFields[:1], descriptorFields, limitFields)

	algorithms = []weir.Algorithm{
		weir.AlgorithmFixedWindow, weir.AlgorithmTokenBucket, weir.AlgorithmSlidingWindowCounter, weir.AlgorithmSlidingWindowLog,
	}
)

// readFields reads a map as envoyproxy/ratelimit does: it accepts any known field at
// any level, ignores those not in validNames, and treats a null value as absent.
func (c *Config) readFields(n yamlfile.Node, validNames []string) yamlfile.Fields {
	f := n.Fields(allFields...)
	for _, name := range allFields {
		switch value := f[name]; {
		case value.IsNull():
			delete(f, name)
		case value.Present() && !slices.Contains(validNames, name):
			c.Warnings = append(c.Warnings, value.Problem("the field has no effect at this level; check its indentation"))
		}
	}
	return f
}

func (c *Config) addDomain(path string, n yamlfile.Node) {
	f := c.readFields(n, rootFields)
	domain := f["domain"].Text()
	switch root := c.domains[domain]; {
	case domain == "":
		n.Errorf("the file has no domain; add one such as \"domain: edge\"")
		return
	case root == nil:
		c.domains[domain] = &node{name: domain, file: path}
	case !c.settings.MergeDomains:
		f["domain"].ReportInvalid("is the domain of %s too; rename one, or set envoy.merge_domains", root.file)
		return
	}
	c.addDescriptors(c.domains[domain], f["descriptors"])
}

func (c *Config) addDescriptors(parent *node, list yamlfile.Node) {
	for _, n := range list.Items() {
		f := c.readFields(n, descriptorFields)
		id, value := f["key"].Text(), f["value"].Text()
		if id == "" {
			n.Errorf("the descriptor has no key; add one such as \"key: remote_address\"")
			continue
		}
		if value != "" {
			id += "_" + value
		}
		child := &node{name: parent.name + "." + id, value: value, shared: f["share_threshold"].Bool(false)}
		if child.shared && !strings.Contains(value, "*") {
			f["share_threshold"].Errorf("share_threshold needs a value with a wildcard, such as \"files/*\"")
		}
		if !parent.addChild(id, child) {
			n.Errorf("%.200q is already a descriptor at this level; keep one", id)
		}
		shadow, quota := f["shadow_mode"].Bool(false), f["quota_mode"].Bool(false)
		if f["rate_limit"].Present() {
			child.rule = c.readRule(f["rate_limit"])
			child.rule.metricLabel, child.rule.shadow, child.rule.quotaMode = child.name, shadow, quota
			c.rules = append(c.rules, child.rule)
		}
		c.addDescriptors(child, f["descriptors"])
	}
}

func (c *Config) readRule(n yamlfile.Node) *rule {
	f := c.readFields(n, limitFields)
	r := &rule{name: f["name"].Text()}
	for _, item := range f["replaces"].Items() {
		name := c.readFields(item, []string{"name"})["name"].Text()
		if name == "" || name == r.name {
			item.Errorf("each entry needs the name of another limit")
		}
		r.replaces = append(r.replaces, name)
	}
	if f["unlimited"].Bool(false) {
		if f["unit"].Text() != "" {
			f["unit"].Errorf("an unlimited rule has no unit; remove one of the two")
		}
		return r
	}
	if !f["unit"].Present() {
		n.Errorf("the unit is missing; add one such as \"unit: minute\"")
	}
	var algorithmNames []string
	for _, algorithm := range algorithms {
		algorithmNames = append(algorithmNames, algorithm.String())
	}
	err := r.setRate(rate{
		requestCount: uint32(f["requests_per_unit"].Int(0, math.MaxUint32, 0)),
		unit:         rls.RateLimitResponse_RateLimit_Unit(1 + f["unit"].ChoiceIndex("second", "minute", "hour", "day", "month", "year", "week")),
		multiplier:   uint32(f["unit_multiplier"].Int(1, math.MaxUint32, 1)),
	}, algorithms[f["algorithm"].ChoiceIndex(algorithmNames...)])
	if err != nil {
		n.Errorf("%v", err)
	}
	return r
}
