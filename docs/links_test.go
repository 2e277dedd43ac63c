package docs_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	fencedBlock       = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	codeSpan          = regexp.MustCompile("`[^`\n]*`")
	linkPattern       = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	headingPattern    = regexp.MustCompile(`(?m)^#+ +(.*)`)
	invalidAnchorChar = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func TestLinksResolve(t *testing.T) {
	for _, page := range slices.Concat(listPages(t, ".."), listPages(t, ".")) {
		for _, target := range extractLinks(t, page) {
			if strings.Contains(target, "://") {
				continue
			}
			path, anchor, hasAnchor := strings.Cut(target, "#")
			file := page
			if path != "" {
				file = filepath.Join(filepath.Dir(page), path)
			}
			if _, err := os.Stat(file); err != nil {
				t.Errorf("%s links to %s: %v", page, target, err)
			} else if hasAnchor && !slices.Contains(listAnchors(t, file), anchor) {
				t.Errorf("%s links to %s, whose anchor matches no heading", page, target)
			}
		}
	}
}

func TestReadmeListsEveryPage(t *testing.T) {
	for _, page := range listPages(t, ".") {
		if !slices.Contains(extractLinks(t, "../README.md"), "docs/"+page) {
			t.Errorf("the README does not link to %s", page)
		}
	}
}

func listPages(t *testing.T, dir string) []string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(dir, "*.md"))
	if len(paths) == 0 {
		t.Fatalf("no pages in %s: %v", dir, err)
	}
	return paths
}

func readWithoutCodeBlocks(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	return fencedBlock.ReplaceAllString(string(text), "")
}

func extractLinks(t *testing.T, page string) (targets []string) {
	for _, match := range linkPattern.FindAllStringSubmatch(codeSpan.ReplaceAllString(readWithoutCodeBlocks(t, page), ""), -1) {
		targets = append(targets, match[1])
	}
	return targets
}

// listAnchors returns the anchors that GitHub generates for the headings of page.
func listAnchors(t *testing.T, page string) (names []string) {
	for _, match := range headingPattern.FindAllStringSubmatch(readWithoutCodeBlocks(t, page), -1) {
		names = append(names, strings.ReplaceAll(invalidAnchorChar.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}
