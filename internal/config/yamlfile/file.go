// Package yamlfile reads YAML configuration files.
//
// Accessors return no errors. They record each problem with its file, line and
// suggested fix, so that all problems can be reported together. Nesting depth and
// alias expansion are bounded.
package yamlfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

const (
	maxDepth = 64
	// maxAliasedValues and maxAliasedBytes bound the total expansion of aliases.
	maxAliasedValues   = 200_000
	maxAliasedBytes    = 16 << 20
	maxPrintedProblems = 50
)

// A File is a parsed document, and the problems found in it so far.
type File struct {
	// LookupEnv, if set, resolves ${VAR} references in scalar values.
	LookupEnv func(string) (string, bool)
	// Hints maps the lowercase name of an unknown field to a suggested fix.
	Hints map[string]string

	name     string
	root     *yaml.Node
	origins  map[*yaml.Node]string // the origin argument of each node created by Set
	problems Problems
	hasError map[*yaml.Node]bool
}

// A Problem is one validation error or warning.
type Problem struct {
	// Source is the file name, or the flag or environment variable that set the value.
	Source string `json:"file"`
	// Line is 1-based, or 0 if the problem has no line.
	Line    int    `json:"line,omitempty"`
	Message string `json:"message"`
}

func (p Problem) String() string {
	if p.Line == 0 {
		return p.Source + ": " + p.Message
	}
	return fmt.Sprintf("%s:%d: %s", p.Source, p.Line, p.Message)
}

// Problems is an error that prints one problem per line.
type Problems []Problem

func (ps Problems) Error() string {
	var lines []string
	for _, p := range ps[:min(len(ps), maxPrintedProblems)] {
		lines = append(lines, p.String())
	}
	if len(ps) > maxPrintedProblems {
		lines = append(lines, fmt.Sprintf("and %d more", len(ps)-maxPrintedProblems))
	}
	return strings.Join(lines, "\n")
}

// Read returns at most maxSize+1 bytes of the file at path, so that Parse can detect
// a file larger than maxSize.
func Read(path string, maxSize int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, int64(maxSize)+1))
}

// New returns an empty file, to be populated with Set.
func New(name string) *File {
	return &File{name: name, root: &yaml.Node{Kind: yaml.MappingNode}}
}

// Parse parses data as a single YAML document of at most maxSize bytes. A non-nil error
// has type Problems.
func Parse(name string, data []byte, maxSize int) (*File, error) {
	newParseError := func(line int, format string, args ...any) (*File, error) {
		return nil, Problems{{name, line, fmt.Sprintf(format, args...)}}
	}
	if len(data) > maxSize {
		return newParseError(0, "the file is larger than %d MiB", maxSize>>20)
	}
	f, decoder := &File{name: name}, yaml.NewDecoder(bytes.NewReader(data))
	for {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && f.root == nil:
			return newParseError(0, "the file is empty")
		case errors.Is(err, io.EOF):
			return f, nil
		case err != nil:
			line, message := describeSyntaxError(err, data)
			return newParseError(line, "%s", message)
		case len(document.Content) == 0 || isNull(document.Content[0]):
			continue
		case f.root != nil:
			return newParseError(document.Content[0].Line, "a second document starts here; a file must contain only one")
		}
		f.root = document.Content[0]
		if n, message := new(aliasExpansion).findLimitViolation(f.root, 0, false); n != nil {
			return newParseError(n.Line, "%s", message)
		}
	}
}

func describeSyntaxError(err error, data []byte) (line int, message string) {
	syntaxErr, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return 0, "not valid YAML: " + err.Error()
	}
	line, message = syntaxErr.Mark.Line, "not valid YAML: "+syntaxErr.Message
	if contextLine := syntaxErr.ContextMark.Line; contextLine != 0 && contextLine != line {
		message += fmt.Sprintf(" (%s, from line %d)", syntaxErr.ContextMsg, contextLine)
	}
	lines, text := strings.Split(string(data), "\n"), ""
	if line >= 1 && line <= len(lines) {
		text = lines[line-1]
	}
	// U+00A0 looks like a space, and the parser may report the error several lines later.
	if i := slices.IndexFunc(lines, hasNoBreakSpace); i >= 0 && i < line {
		return i + 1, "not valid YAML: the line has a no-break space; retype its spaces"
	}
	switch indent := text[:len(text)-len(strings.TrimLeft(text, " \t"))]; {
	case strings.Contains(indent, "\t"):
		message += "; indent with spaces, not tabs"
	case strings.HasPrefix(text, "```"):
		message += "; remove the Markdown fence"
	case strings.HasPrefix(syntaxErr.Message, "unknown anchor") || unquotedAsteriskRegexp.MatchString(text):
		message += "; put text that starts with * in double quotes, or define the anchor above"
	case strings.Contains(text, "${") || strings.Contains(text, "/{") || strings.Contains(text, "['"):
		message += "; put a value that has braces or brackets in double quotes"
	case line > 0:
		message += "; check the indentation, quotes and brackets up to this line"
	default:
		message += "; save the file as UTF-8"
	}
	return line, message
}

var unquotedAsteriskRegexp = regexp.MustCompile(`(^|[\s\[{,])\*($|[\s:,\]}])`)

func hasNoBreakSpace(line string) bool {
	code, _, _ := strings.Cut(line, "#")
	return strings.Contains(code, "\u00a0")
}

// An aliasExpansion counts the values and bytes that aliases have expanded to.
type aliasExpansion struct{ valueCount, byteCount int }

// findLimitViolation returns the first node that exceeds maxDepth or an alias expansion
// limit, with an error message, or nil. An alias cycle always exceeds a limit.
func (e *aliasExpansion) findLimitViolation(n *yaml.Node, depth int, aliased bool) (*yaml.Node, string) {
	if aliased {
		e.valueCount, e.byteCount = e.valueCount+1, e.byteCount+len(n.Value)
	}
	switch {
	case depth > maxDepth:
		return n, fmt.Sprintf("values nest more than %d deep", maxDepth)
	case e.valueCount > maxAliasedValues:
		return n, fmt.Sprintf("aliases expand to more than %d values", maxAliasedValues)
	case e.byteCount > maxAliasedBytes:
		return n, fmt.Sprintf("aliases expand to more than %d MiB of text", maxAliasedBytes>>20)
	case n.Kind == yaml.AliasNode:
		return e.findLimitViolation(n.Alias, depth+1, true)
	}
	for _, child := range n.Content {
		if found, message := e.findLimitViolation(child, depth+1, aliased); found != nil {
			return found, message
		}
	}
	return nil, ""
}

// Root returns the document.
func (f *File) Root() Node { return Node{file: f, yaml: f.root} }

// Set replaces the value at path, and attributes any problem with it to origin. One
// element in values sets a scalar; any other number sets a list.
func (f *File) Set(origin string, path []string, values ...string) {
	value := f.newNode(origin, yaml.SequenceNode, "")
	for _, text := range values {
		value.Content = append(value.Content, f.newNode(origin, yaml.ScalarNode, text))
	}
	if len(values) == 1 {
		value = value.Content[0]
	}
	f.root = f.cloneWithValue(origin, f.root, path, value)
}

// cloneWithValue returns a copy of parent that has value at path. parent is not
// modified, because an alias or a merge key may refer to it.
func (f *File) cloneWithValue(origin string, parent *yaml.Node, path []string, value *yaml.Node) *yaml.Node {
	if len(path) == 0 {
		return value
	}
	if parent.Kind != yaml.MappingNode {
		return parent // the type error is reported when parent is read
	}
	key, child := f.newNode(origin, yaml.ScalarNode, path[0]), f.newNode(origin, yaml.MappingNode, "")
	for _, entry := range (Node{file: new(File), yaml: parent}).Entries() { // a temporary File discards problems, which are reported on read
		if entry.Name == path[0] {
			key, child = entry.Key.yaml, entry.Value.yaml
		}
	}
	child = f.cloneWithValue(origin, child, path[1:], value)

	clone := *parent
	clone.Content = slices.Clone(parent.Content)
	if keyIndex := slices.Index(clone.Content, key); keyIndex >= 0 {
		clone.Content[keyIndex+1] = child
	} else {
		clone.Content = append(clone.Content, key, child)
	}
	if parentOrigin, ok := f.origins[parent]; ok {
		f.origins[&clone] = parentOrigin
	}
	return &clone
}

func (f *File) newNode(origin string, kind yaml.Kind, text string) *yaml.Node {
	if f.origins == nil {
		f.origins = make(map[*yaml.Node]string)
	}
	n := &yaml.Node{Kind: kind, Value: text, Tag: "!!str"}
	f.origins[n] = origin
	return n
}

// AddProblems adds the problems of a file that f references.
func (f *File) AddProblems(problems Problems) { f.problems = append(f.problems, problems...) }

// Problems returns the recorded problems, sorted by source and line.
func (f *File) Problems() Problems {
	slices.SortStableFunc(f.problems, func(a, b Problem) int {
		return cmp.Or(strings.Compare(a.Source, b.Source), a.Line-b.Line)
	})
	return f.problems
}
