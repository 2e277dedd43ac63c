package jsonscan

import (
	"encoding/json"
	"runtime/debug"
	"strings"
	"testing"
)

func FuzzValid(f *testing.F) {
	for text := range strings.FieldsSeq(`{} [] {"a":[1,-0.5e+3,true,null,"\u00e9\n"]} "é" 0 {"a":1,} [1,] [01] [1.] [.5] [1e] [-] [+1] [tru] [nul] [NaN]
		{"a"} {a:1} {"a":1}} {"a":1}{} ["\x"] ["\u12"] ["\ud800"] ["a ['a'] [1]//`) {
		f.Add(text)
	}
	for _, text := range []string{"", " ", " {\r\n\t} ", "{}\x00", "\v{}", "\ufeff{}", "[\"\t\"]", "[\"\x7f\xff\"]"} {
		f.Add(text)
	}
	f.Fuzz(assertMatchesStandardLibrary)
}

func assertMatchesStandardLibrary(t *testing.T, text string) {
	if actual, expected := Valid(text), json.Valid([]byte(text)); actual != expected {
		t.Errorf("%.80q (%d bytes): Valid returned %t, expected %t", text, len(text), actual, expected)
	}
}

func TestValidLimitsDepthWithoutRecursion(t *testing.T) {
	buildNested := func(opening, inner, closing string, depth int) string {
		return strings.Repeat(opening, depth) + inner + strings.Repeat(closing, depth)
	}
	expected := make(map[string]bool)
	for _, depth := range []int{maxDepth - 1, maxDepth, maxDepth + 1} {
		for _, text := range []string{
			buildNested("[", "", "]", depth),
			buildNested(`{"]}\"]":`, "1", "}", depth),
			`["` + buildNested("[", "", "{", depth) + `"]`,
			"[" + buildNested("[],", "[]", ",{}", depth) + "]",
			`["` + buildNested("[", "", "", depth),
		} {
			expected[text] = json.Valid([]byte(text))
		}
	}
	defer debug.SetMaxStack(debug.SetMaxStack(64 << 10))
	t.Run("on a new stack", func(t *testing.T) {
		for text, valid := range expected {
			if Valid(text) != valid {
				t.Errorf("%.80q (%d bytes): expected %t", text, len(text), valid)
			}
		}
	})
}

func TestValidWithEveryByteAtEveryOffset(t *testing.T) {
	const text = ` {"a long name, é":[-10.25e+3,0,true,false,null,"\u00aF\n",{}, [ ]]} `
	for offset := range len(text) {
		assertMatchesStandardLibrary(t, text[:offset])
		for c := range 256 {
			replacement := string([]byte{byte(c)})
			assertMatchesStandardLibrary(t, text[:offset]+replacement+text[offset+1:])
			assertMatchesStandardLibrary(t, text[:offset]+replacement+text[offset:])
		}
	}
}
