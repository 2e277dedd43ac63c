package record

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

func TestParseJSONFlattensFields(t *testing.T) {
	r := testutil.Must(ParseJSON(` {"ID": "ac\u006de ", "budget": 1e6, "big": 9007199254740993, "active": true, "note": null,
		"limits": {"rpm": 60}, "teams": ["a", {"name": "b"}], "long": "` + strings.Repeat("x", 300) + `", "last": "z"}`))
	for path, expected := range map[string]string{
		"id": "acme", "budget": "1000000", "big": "9007199254740993", "active": "true", "limits.rpm": "60", "teams.0": "a",
		"teams.1.name": "b", "long": strings.Repeat("x", 300), "last": "z", "note": "", "limits": "", "teams": "", "missing": "",
	} {
		testutil.AssertEqual(t, path, r.FindField(path), expected)
	}
	testutil.AssertEqual(t, "an empty object is a record", testutil.Must(ParseJSON("{}")) != "", true)
	testutil.AssertEqual(t, "a field of no record", Record("").FindField("id"), "")
}

func TestParseJSONRejectsInvalidDocuments(t *testing.T) {
	for document, expected := range map[string]error{
		"": errNotObject, "null": errNotObject, `[{"id": 1}]`: errNotObject, `{"id": 1`: errNotObject, `{} {}`: errNotObject,
		`{"a": "` + strings.Repeat("x", MaxBytes) + `"}`:                              errTooLarge,
		`{"` + strings.Repeat("x", 1000) + `": [` + strings.Repeat("1,", 100) + `1]}`: errTooLarge, // each path repeats the name
		`{"a":` + strings.Repeat("[", maxDepth) + strings.Repeat("]", maxDepth) + `}`: errTooDeep,
	} {
		_, err := ParseJSON(document)
		testutil.AssertEqual(t, document[:min(len(document), 20)], err, expected)
	}
}
