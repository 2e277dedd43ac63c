package accesslog

import "testing"

// test.members precedes the required fields, so the line is skipped if parsing stops there.
func TestJSONMemberValues(t *testing.T) {
	s := newTestSchema(t, nil)
	for _, test := range []struct{ name, members, expectedAPIKey string }{
		{"first duplicate wins", `"x-api-key":"a","x-api-key":"b"`, "a"},
		{"null duplicate is ignored", `"x-api-key":null,"x-api-key":"b"`, "b"},
		{"invalid UTF-8", "\"x-api-key\":\"a\xff\"", "a\xff"},
		{"invalid UTF-8 with escapes", "\"x-api-key\":\"\\u0041\xff\\/\xfe\"", "A\xff/\xfe"},
		{"surrogate pair", `"x-api-key":"\ud83d\ude00"`, "\U0001F600"},
		{"unpaired surrogate", `"x-api-key":"\ud83d-suffix"`, "\uFFFD-suffix"},
		{"array", `"x-api-key":["a\"",1.50,null,true,{"b":1}]`, `a", 1.5, , true, {"b":1}`},
		{"empty array", `"x-api-key":[]`, ""},
		{"object", `"x-api-key":{"a":"b"}`, ""},
		{"nginx escape in another member", `"referer":"\x22","x-api-key":"a"`, "a"},
		{"nginx escape ends the value", `"x-api-key":"a\x22b"`, "a"},
		{"control character", "\"x-api-key\":\"a\tb\"", "a\tb"},
		{"unquoted values", `"size":-,"code":009,"x-api-key":10.0.0.1:80`, "10.0.0.1:80"},
		{"trailing commas", `"tags":[1, ],"request":{"headers":{"x-api-key":"a",}}`, "a"},
	} {
		line := `{` + test.members + `,"time":1772442007,"ip":"192.0.2.1","method":"GET","path":"/a"}`
		expected := "09:00:07 192.0.2.1 GET  /a  0  [ " + test.expectedAPIKey + "]"
		if actual := describeEntry(s, line); actual != expected {
			t.Errorf("%s: got %q, expected %q", test.name, actual, expected)
		}
	}
}
