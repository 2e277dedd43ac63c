package jsondecode

import (
	"encoding/json"
	"strings"
	"testing"
)

func readAllMembers(d *Decoder) {
	isObject := d.ConsumeToken('{')
	if !isObject && !d.ConsumeToken('[') {
		d.ReadText()
		return
	}
	for d.NextMember() {
		if isObject {
			d.ReadText()
		}
		readAllMembers(d)
	}
}

func FuzzFinishMatchesJSONValid(f *testing.F) {
	for document := range strings.FieldsSeq(`{} [] {"a":[1,-0.5e+3,true,null,"\u00e9\n"]} {"a":1,"a":2} "é" 0 {"a":1,} [1,] [01] [1.]
		[tru] {"a"} {a:1} {1:1} {[]:1} {"a":} {"a":1] [1} {"a":1}} {}{} ["\x"] ["\ud800"] ["a ]`) {
		f.Add(document)
	}
	for _, document := range []string{"", " ", " {\r\n\t} ", "{}\x00", "\ufeff{}", "[\"\t\"]", "[\"\\n\xff\"]"} {
		f.Add(document)
	}
	f.Fuzz(func(t *testing.T, document string) {
		expected := json.Valid([]byte(document))
		for name, readValue := range map[string]func(*Decoder){
			"SkipValue":  (*Decoder).SkipValue,
			"ReadRaw":    func(d *Decoder) { d.ReadRaw() },
			"NextMember": readAllMembers,
		} {
			d := NewDecoder(document)
			readValue(d)
			if actual := d.Finish(); actual != expected {
				t.Errorf("%q read with %s: Finish() = %t, expected %t", document, name, actual, expected)
			}
			d.Release()
		}
	})
}

func TestReadText(t *testing.T) {
	for literal, expected := range map[string]string{
		`"a"`: "a", `"\u0061\ud800"`: "a\ufffd", "\"\xff\\n\xfe\"": "\xff\n\xfe", `1.0`: "1.0", `{"a": [1]}`: `{"a": [1]}`,
	} {
		d := NewDecoder("[0 , " + literal + " ]")
		d.ConsumeToken('[')
		d.SkipValue()
		if actual := d.ReadText(); actual != expected || !d.Finish() {
			t.Errorf("ReadText(%q) = %q, expected %q", literal, actual, expected)
		}
		d.Release()
	}
}
