package compiler_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
)

// FuzzParse checks that a file either fails with problems whose lines are within it, or
// compiles to the same policy with CRLF line endings and a byte-order mark.
func FuzzParse(f *testing.F) {
	files, _ := filepath.Glob("../../engine/testdata/*.yaml")
	if len(files) == 0 {
		f.Fatal("expected seed files in internal/engine/testdata")
	}
	for _, file := range files {
		text, _ := os.ReadFile(file)
		f.Add(string(text))
	}
	f.Add(`{upstream: "${UNSET}", limits: {a: {rate: "${RATE}"}}}`)
	name := filepath.Join(f.TempDir(), "weir.yaml")
	externalPathSyntax, lineBreak := regexp.MustCompile(`lookup\W*/|\.\.`), regexp.MustCompile(`\r\n|[\r\n\x{85}\x{2028}\x{2029}]`)
	f.Fuzz(func(t *testing.T, text string) {
		if externalPathSyntax.MatchString(text) || !utf8.ValidString(text) || strings.ContainsRune(text, '\ufeff') {
			return
		}
		p, err := compiler.Parse(name, []byte(text), withTestEnv)
		if err != nil {
			problems, _ := errors.AsType[yamlfile.Problems](err)
			if len(problems) == 0 || problems[len(problems)-1].Line > len(lineBreak.Split(text, -1))+1 {
				t.Errorf("expected problems with lines in the file, got %v", err)
			}
			return
		}
		windowsText := "\ufeff" + regexp.MustCompile(`\r?\n`).ReplaceAllString(text, "\r\n")
		if reparsed, err := compiler.Parse(name, []byte(windowsText), withTestEnv); err != nil || describeLimits(reparsed) != describeLimits(p) {
			t.Errorf("expected the same policy with CRLF and a byte-order mark: %v", err)
		}
		for _, test := range p.Tests {
			for _, step := range test.Steps {
				var e policy.Evaluation
				_ = e.Run(p.Policy, &policy.Input{Request: &step.Request, Attributes: step.Attributes, Claims: step.Claims})
				for _, m := range e.Matches {
					if m.Key == "" || m.Cost < 0 || len(m.Rates) == 0 && m.Concurrent == nil {
						t.Errorf("%s: expected a key, a non-negative cost and a quota, got %+v", m.Limit.Name, m)
					}
				}
			}
		}
	})
}

// FuzzAttribute checks that the canonical name of a nested field compiles to itself,
// and extracts that field from a JSON document.
func FuzzAttribute(f *testing.F) {
	f.Add("user", "id")
	f.Add("https://id.example/claims", "plan")
	f.Add("it's", `a "b"`)
	f.Add("x.'].['y.", "0")
	f.Add("0", "\v")
	loadPolicy := func(key string) (*compiler.File, error) {
		return compiler.New(compiler.Set("test", "jwt.secret", strings.Repeat("s", 32)),
			compiler.Set("test", "limits.a.rate", "1/s"), compiler.Set("test", "limits.a.key", key))
	}
	f.Fuzz(func(t *testing.T, outerName, innerName string) {
		reference := "jwt"
		for _, name := range []string{outerName, innerName} {
			quote := `'`
			if strings.Contains(name, quote) {
				quote = `"`
			}
			if name == "" || strings.Contains(name, quote) || !utf8.ValidString(name) {
				return
			}
			reference += "[" + quote + name + quote + "]"
		}
		p, err := loadPolicy(reference)
		if err != nil {
			t.Fatal(err)
		}
		canonicalName := p.Limits[0].Sources()[0]
		if p, err = loadPolicy(canonicalName); err != nil || p.Limits[0].Sources()[0] != canonicalName {
			t.Fatalf("%s: expected its canonical name %s to compile to itself: %v", reference, canonicalName, err)
		}
		claims, _ := json.Marshal(map[string]any{outerName: map[string]string{innerName: "found"}})
		var e policy.Evaluation
		expected, _ := p.ParseKey(p.Limits[0], []string{"found"})
		if err := e.Run(p.Policy, &policy.Input{Request: &policy.StaticRequest{HTTPMethod: "GET", RawPath: "/", Address: netip.MustParseAddr("192.0.2.1")}, Claims: string(claims)}); err != nil || e.Matches[0].Key != expected.Digest {
			t.Errorf("expected %s to extract its value from %s: %v", canonicalName, claims, err)
		}
	})
}
