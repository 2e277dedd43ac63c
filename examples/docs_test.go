package examples_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/offline/policytest"
	"github.com/weir/weir/internal/policy/compiler"
)

// A snippet is a policy in a fenced YAML block of a Markdown page.
type snippet struct {
	page string
	line int // line number of the opening fence
	text string
	// files maps the label of each labelled block on the page to the block's content.
	files map[string]string
}

var (
	yamlBlock        = regexp.MustCompile("(?ms)^( *)```(?:ya?ml|csv)(?: +([^\n]*))?\n(.*?)^ *```")
	limitField       = regexp.MustCompile(`(?m)^(rate|concurrent):`)
	lookupFile       = regexp.MustCompile(`lookup: *"?([\w./-]+\.(?:ya?ml|json|csv))`)
	requiredVariable = regexp.MustCompile(`\$\{(\w+)\}`)
)

// extractSnippets returns the YAML blocks of the root and docs/ pages, except those whose
// fence has a label, as in "yaml traefik". A block that holds the fields of a single
// limit is wrapped in a policy.
func extractSnippets(t *testing.T) (snippets []snippet) {
	t.Helper()
	rootPages, _ := filepath.Glob("../*.md") // Glob fails only on an invalid pattern
	for _, page := range append(rootPages, globFiles(t, "../docs/*.md")...) {
		text, files := readFile(t, page), make(map[string]string)
		for _, bounds := range yamlBlock.FindAllStringIndex(text, -1) {
			parts := yamlBlock.FindStringSubmatch(text[bounds[0]:bounds[1]])
			indent, label := parts[1], strings.TrimSpace(parts[2])
			block := strings.ReplaceAll("\n"+parts[3], "\n"+indent, "\n")[1:]
			if label != "" {
				files[label] = block
				continue
			}
			if limitField.MatchString(block) {
				block = "limits:\n  shown:" + strings.ReplaceAll("\n"+block, "\n", "\n    ")
			}
			snippets = append(snippets, snippet{filepath.Base(page), strings.Count(text[:bounds[0]], "\n") + 1, block, files})
		}
	}
	if len(snippets) == 0 {
		t.Fatal("the docs contain no policy")
	}
	return snippets
}

func (s snippet) formatName() string { return fmt.Sprintf("%s:%d", s.page, s.line) }

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

// compilePolicy compiles s with placeholder environment variables. Each lookup file has
// the content of the block labelled with its name, or placeholder content.
func (s snippet) compilePolicy(t *testing.T) (*compiler.File, error) {
	t.Helper()
	dir := t.TempDir()
	for _, match := range lookupFile.FindAllStringSubmatch(s.text, -1) {
		content, found := s.files[match[1]]
		if !found {
			content = "key: value"
		}
		path := filepath.Join(dir, match[1])
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	env := make(map[string]string)
	for _, match := range requiredVariable.FindAllStringSubmatch(s.text, -1) {
		env[match[1]] = "https://long-enough-for-a-secret.example"
	}
	return compiler.Parse(filepath.Join(dir, "weir.yaml"), []byte(s.text), withEnv(env))
}

func TestDocumentedPoliciesPass(t *testing.T) {
	for _, s := range extractSnippets(t) {
		t.Run(s.formatName(), func(t *testing.T) {
			p, err := s.compilePolicy(t)
			if err != nil {
				t.Fatalf("%v\nIf the block is not a policy, add a label after the language of its fence.", err)
			}
			assertNoFailures(t, policytest.Run(p)...)
		})
	}
}

func TestReferenceDocumentsAllFields(t *testing.T) {
	reference := readFile(t, "../docs/policy-reference.md")
	for definition, fields := range listSchemaFields(t) {
		for _, field := range fields {
			if !strings.Contains(reference, "`"+field+"`") {
				t.Errorf("docs/policy-reference.md does not document %q, a field of %s", field, definition)
			}
		}
	}
}
