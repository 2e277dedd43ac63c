package urlpath

import (
	"net/url"
	"path"
	"slices"
	"strings"
	"testing"
)

// matchPath matches raw against set, which must contain one pattern.
func matchPath(set *Set, raw string) (m Match, found bool, err error) {
	var p Path
	if err := p.Parse(raw); err != nil {
		return m, false, err
	}
	if matches := set.Match(nil, &p); len(matches) > 0 {
		return matches[0], true, nil
	}
	return m, false, nil
}

// listBackendPaths returns the paths to which standard-library servers would resolve raw.
func listBackendPaths(raw string) (paths []string) {
	if u, err := url.ParseRequestURI(raw); err == nil {
		paths = append(paths, u.Path, path.Clean(u.Path), path.Clean(strings.ReplaceAll(u.Path, `\`, "/")))
	}
	if u, err := (&url.URL{Scheme: "http", Host: "backend", Path: "/"}).Parse(raw); err == nil {
		paths = append(paths, u.Path)
	}
	return paths
}

// A pattern matches if any backend would route the path to it. MatchesAllVariants is
// true only if every backend would.
func FuzzPath(f *testing.F) {
	for _, raw := range []string{"a/b/c", "x/../a/b", "a/b/%2e%2e", "/host/a/b", `a\b`, "a%2Fb", "a/b;x", "a/b#", "a//b/"} {
		f.Add(raw)
	}
	var set Set
	if _, err := set.Add("/a/b", false); err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		raw, _, _ = strings.Cut("/"+raw, "?")
		m, found, err := matchPath(&set, raw)
		if err != nil {
			return
		}
		for _, backendPath := range listBackendPaths(raw) {
			switch hasPrefix := strings.HasPrefix(backendPath+"/", "/a/b/"); {
			case hasPrefix && !found:
				t.Errorf("%q does not match, but can be served as %q", raw, backendPath)
			case !hasPrefix && found && m.MatchesAllVariants():
				t.Errorf("%q matches all variants, but can be served as %q", raw, backendPath)
			}
		}
	})
}

// parseUnambiguous returns the same single variant as addVariants.
func FuzzUnambiguousPath(f *testing.F) {
	for _, raw := range []string{"users/7/a.png", "café/", "login\x00", "login\t", "login\u00a0/x"} {
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		var fastPath, slowPath Path
		if raw == "" || !fastPath.parseUnambiguous(raw) || slowPath.addVariants(raw) != nil {
			return
		}
		if slowPath.HasDotSegments || !slices.EqualFunc(fastPath.variants, slowPath.variants, slices.Equal) {
			t.Errorf("%q: fast path returned %q, slow path returned %q", raw, fastPath.variants, slowPath.variants)
		}
	})
}

// Pattern.Text parses to the same pattern, and the pattern matches a path built by
// substituting a value for each parameter.
func FuzzPattern(f *testing.F) {
	f.Add("/repos/{owner}/*/Issues/")
	f.Add("//caf%C3%A9/a%2Fb/{id}")
	f.Fuzz(func(t *testing.T, text string) {
		var set Set
		pattern, err := set.Add(text, true)
		if err != nil {
			return
		}
		if reparsed, err := set.Add(pattern.Text, true); reparsed != pattern {
			t.Errorf("%q is printed as %q, which is another pattern: %v", text, pattern.Text, err)
		}
		var rawSegments []string
		for _, s := range pattern.segments {
			if s.isWildcard {
				rawSegments = append(rawSegments, "007")
			} else {
				rawSegments = append(rawSegments, url.PathEscape(s.text))
			}
		}
		raw := "/" + strings.Join(rawSegments, "/")
		m, found, err := matchPath(&set, raw)
		if err != nil {
			return
		}
		if !found {
			t.Fatalf("%q does not match %q", text, raw)
		}
		for _, s := range pattern.segments {
			if s.isWildcard && m.MatchesAllVariantsFold() && m.Param(s.text) != "7" {
				t.Errorf("%q finds %q for {%s} in %q", text, m.Param(s.text), s.text, raw)
			}
		}
	})
}

func FuzzUnescape(f *testing.F) {
	f.Add("a%2Fb%C3%a9+")
	f.Fuzz(func(t *testing.T, text string) {
		expected, err := url.PathUnescape(text)
		if actual := Unescape("%zz" + text + "%"); err == nil && actual != "%zz"+expected+"%" {
			t.Errorf("between two malformed escapes, %q became %q", text, actual)
		}
	})
}
