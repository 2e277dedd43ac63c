package yamlfile

import (
	"errors"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/weir/weir/internal/config/suggest"
)

// Every scalar is parsed from its text, so quoting a value does not change its type.

var variableRegexp = regexp.MustCompile(`\$\$\{|\$\{([A-Za-z_]\w*)(:-[^}]*)?\}|\$\{`)

// Text returns a scalar, which may be empty, with environment variables expanded.
func (n Node) Text() string {
	if !n.Present() {
		return ""
	}
	if n.yaml.Kind != yaml.ScalarNode || n.IsNull() {
		n.Errorf("expected a single value, found %s", n.describeKind())
		return ""
	}
	if _, isSet := n.file.origins[n.yaml]; isSet || n.file.LookupEnv == nil || !strings.Contains(n.yaml.Value, "${") {
		return n.yaml.Value
	}
	return variableRegexp.ReplaceAllStringFunc(n.yaml.Value, n.expandVariable)
}

// Source returns a scalar as written, before variables are expanded.
func (n Node) Source() string {
	if !n.Present() {
		return ""
	}
	return n.yaml.Value
}

// WithSource returns a scalar at n's position whose source is text, so that a part of a
// value can be expanded, or quoted in a problem, without the rest.
func (n Node) WithSource(text string) Node {
	part := n.file.NewScalar(n.Line(), text)
	part.path = n.path
	return part
}

// NewScalar returns a value at line, for a file that is not YAML.
func (f *File) NewScalar(line int, text string) Node {
	return Node{file: f, yaml: &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text, Line: line}}
}

func (n Node) expandVariable(reference string) string {
	if reference == "$${" {
		return "${"
	}
	parts := variableRegexp.FindStringSubmatch(reference)
	name := parts[1]
	fallback, hasFallback := strings.CutPrefix(parts[2], ":-")
	value, isSet := n.file.LookupEnv(name)
	switch {
	case name == "":
		n.Errorf("a variable is written ${NAME} or ${NAME:-default}; write $${ for those two characters")
	case value == "" && hasFallback:
		return fallback
	case !isSet:
		n.Errorf("the variable %s is not set; set it, or give a default with ${%s:-default}", name, name)
	}
	return value
}

// NonEmptyString returns a scalar with surrounding whitespace trimmed, and records a
// problem if the result is empty.
func (n Node) NonEmptyString() string {
	text := strings.TrimSpace(n.Text())
	switch {
	case text == "":
		n.Errorf("the value is empty; give one, or remove the field")
	case strings.ContainsAny(text[:min(len(text), 3)], "“”‘’"):
		n.ReportInvalid("is in typographic quotes; use straight ones")
	}
	return text
}

// ChoiceIndex returns the index of the lowercased value in choices, or 0 if the value is
// absent or invalid.
func (n Node) ChoiceIndex(choices ...string) int {
	text := n.NonEmptyString()
	i := slices.Index(choices, strings.ToLower(text))
	if i < 0 {
		n.ReportInvalid("is not known; %s", suggest.FormatHint(text, choices))
	}
	return max(i, 0)
}

// Bool returns a Boolean, or fallback if the value is absent or invalid.
func (n Node) Bool(fallback bool) bool {
	switch strings.ToLower(n.NonEmptyString()) {
	case "true", "yes", "on":
		return true
	case "false", "no", "off":
		return false
	}
	n.ReportInvalid("is neither true nor false")
	return fallback
}

// Int returns an integer from minValue to maxValue inclusive, or fallback if the value
// is absent or invalid.
func (n Node) Int(minValue, maxValue, fallback int64) int64 {
	number, err := ParseNumber(n.NonEmptyString())
	if errors.Is(err, ErrSeparator) {
		n.ReportInvalid("%v", err)
	}
	if err != nil || number != math.Trunc(number) || number < float64(minValue) || number > float64(maxValue) {
		n.ReportInvalid("is not a whole number from %d to %d", minValue, maxValue)
		return fallback
	}
	return int64(number)
}

var (
	decimalRegexp = regexp.MustCompile(`^[+-]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][+-]?\d+)?$`)
	// The trailing zero suggests a thousands separator, since a fraction would omit it.
	ambiguousThousandsRegexp = regexp.MustCompile(`^[1-9]\d{0,2}\.\d\d0$`)
)

// ErrSeparator is returned for a number such as 1,000 or 1.000, which is 1000 or 1
// depending on the locale. Its message is a predicate whose subject is the number.
var ErrSeparator = errors.New("has a comma or a point that can be read in two ways; write 1000 or 1_000 for a thousand, and 0.5 for a half")

// ParseNumber parses a decimal number. Underscores may separate its digits.
func ParseNumber(text string) (float64, error) {
	switch {
	case strings.Contains(text, ",") || ambiguousThousandsRegexp.MatchString(text):
		return 0, ErrSeparator
	case !decimalRegexp.MatchString(text):
		return 0, errors.New("not a number")
	}
	return strconv.ParseFloat(strings.ReplaceAll(text, "_", ""), 64)
}
