package body

import (
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const maxJSONDepth = 10_000

func readJSONFields(t *testing.T, document string, fields ...Field) []Value {
	t.Helper()
	values, _, err := Request{Raw: []byte(document), ContentType: "application/json"}.Read(fields, 1<<20)
	if err != nil {
		t.Fatalf("%.80q: %v", document, err)
	}
	return values
}

func tapJSONField(document string, field Field) string {
	tap := NewTap([]Field{field}, "application/json", "", nil)
	_, _ = tap.Write([]byte(document))
	return tap.End()[0]
}

// assertJSONField checks the value of field in a request body, a response body and JWT claims.
func assertJSONField(t *testing.T, document string, field Field, expected Value) {
	t.Helper()
	if actual := readJSONFields(t, document, field)[0]; actual != expected {
		t.Errorf("Request.Read(%.80q) = %+v, expected %+v", document, actual, expected)
	}
	if actual := tapJSONField(document, field); actual != expected.Text {
		t.Errorf("Tap(%.80q) = %q, expected %q", document, actual, expected.Text)
	}
	if actual := FindJSON(document, field); actual != expected {
		t.Errorf("FindJSON(%.80q) = %+v, expected %+v", document, actual, expected)
	}
}

func TestJSONScalarNormalization(t *testing.T) {
	for literal, expected := range map[string]string{
		`null`: "", `true`: "true", `false`: "false",

		`100`: "100", `1e2`: "100", `1.0E+2`: "100", `1000e-1`: "100", `0.50`: "0.5",
		`-0`: "-0", `-0.0`: "-0", `1e999`: "+Inf", `-1e999`: "-Inf", `1e-999`: "0",
		`9007199254740993`: "9007199254740993", `9007199254740993.0`: "9007199254740992",

		`" x\n"`: "x", `"1e2"`: "1e2", `"\u0078\/\"\\"`: `x/"\`, `"\u0000"`: "\x00",
		`"\ud83d\ude00"`: "😀", `"\ud800"`: "\ufffd", `"\udc00\ud800x"`: "\ufffd\ufffdx", `"\ud800\u0078"`: "\ufffdx",

		// Invalid UTF-8 is preserved, whether or not the string has escapes.
		"\"\xff\"": "\xff", "\"\xff\\u0078\xe2\x82\"": "\xffx\xe2\x82", "\"\\ud83d\xff\\ude00\ufffd\"": "\ufffd\xff\ufffd\ufffd",
	} {
		assertJSONField(t, `{"a":`+literal+`}`, Field{"a"}, Value{Text: expected})
	}
}

func TestJSONDuplicateAndCaseVariantNames(t *testing.T) {
	ambiguous := Value{Err: ErrAmbiguous}
	for document, expected := range map[string]Value{
		`{"A":{"\u212a":1}}`:                      {Text: "1"}, // U+212A KELVIN SIGN folds to k
		`{"a":{"k":1,"K":1.0,"k":" 1"}}`:          {Text: "1"},
		`{"a":{"k":1},"z":0,"a":{"k":1}}`:         {Text: "1"},
		`{"k":2,"z":{"k":3},"a":{"k":1}}`:         {Text: "1"},
		`{"a":{},"a":7,"a":{"k":null}}`:           {},
		`{"a":{"k":[],"k":{"k":1}}}`:              {Err: ErrNotScalar},
		`{"a":{"k":1,"\u006b":2}}`:                ambiguous,
		`{"a":{"k":1,"k":2,"k":1}}`:               ambiguous,
		`{"a":{"k":1,"k":[1]}}`:                   ambiguous,
		`{"a":{"k":1},"a":null}`:                  ambiguous,
		`{"a":{"z":1},"a":{"k":1}}`:               ambiguous,
		`{"a":{"k":1},"a":[{"k":1}]}`:             ambiguous,
		"{\"a\":{\"k\":\"\xfe\",\"k\":\"\xff\"}}": ambiguous,
	} {
		assertJSONField(t, document, Field{"a", "k"}, expected)
	}
}

func TestJSONFieldsWithSharedPrefix(t *testing.T) {
	actual := readJSONFields(t, `{"a":[{"b":1},"x"],"c":{"0":true}}`,
		Field{"a"}, Field{"a", "0", "b"}, Field{"A", "1"}, Field{"a", "1", "b"}, Field{"a", "01"}, Field{"c", "0"}, Field{"c", "0"})
	expected := []Value{{Err: ErrNotScalar}, {Text: "1"}, {Text: "x"}, {}, {}, {Text: "true"}, {Text: "true"}}
	if !slices.Equal(actual, expected) {
		t.Errorf("values are %+v, expected %+v", actual, expected)
	}
}

func assertInvalidJSON(t *testing.T, document string) {
	t.Helper()
	if actual := readJSONFields(t, document, Field{"a"})[0]; actual.Err == nil || !strings.Contains(actual.Err.Error(), "not valid JSON") {
		t.Errorf("Request.Read(%.80q) = %+v, expected a syntax error", document, actual)
	}
	if actual := tapJSONField(document, Field{"a"}); actual != "" {
		t.Errorf("Tap(%.80q) = %q, expected no value", document, actual)
	}
}

func TestInvalidJSONYieldsNoValue(t *testing.T) {
	const valid = `{"a":1,"z":["\u00e9",-1.5e3,true,{}]}`
	for length := 1; length < len(valid); length++ {
		assertInvalidJSON(t, valid[:length])
	}
	for _, document := range []string{" ", "\ufeff", " \ufeff" + valid, valid + valid, valid + ",", valid + "}", valid + "\x00", valid + "\v", `{"a":1,}`, `{"a":1,2:3}`} {
		assertInvalidJSON(t, document)
	}
	for _, literal := range []string{`01`, `1.`, `.5`, `+1`, `0x1`, `NaN`, `tru`, `'x'`, `"\x"`, `"\u12"`, "\"\t\"", `[1,]`, `[}`} {
		assertInvalidJSON(t, `{"a":`+literal+`}`)
		assertInvalidJSON(t, `{"a":1,"z":`+literal+`}`)
	}
}

func TestJSONByteOrderMarkIsIgnored(t *testing.T) {
	const document = "\ufeff {\"a\":1}\r\n"
	if requestValue, responseValue := readJSONFields(t, document, Field{"a"})[0], tapJSONField(document, Field{"a"}); requestValue.Text != "1" || responseValue != "1" {
		t.Errorf("request value is %+v and response value is %q, expected 1", requestValue, responseValue)
	}
}

func TestJSONDepthIsBoundedWithoutRecursion(t *testing.T) {
	buildArray := func(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }
	defer debug.SetMaxStack(debug.SetMaxStack(64 << 10))
	assertJSONField(t, `{"a":1,"z":`+buildArray(maxJSONDepth-1)+`}`, Field{"a"}, Value{Text: "1"})
	assertJSONField(t, `{"a":`+buildArray(maxJSONDepth-1)+`}`, Field{"a"}, Value{Err: ErrNotScalar})
	assertInvalidJSON(t, `{"a":1,"z":`+buildArray(maxJSONDepth)+`}`)
	assertInvalidJSON(t, `{"a":1,`+buildArray(maxJSONDepth-1)+`:1}`)
}
