package jsonscan

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

// A recordingVisitor selects every value except those called "skip".
type recordingVisitor struct{ strings.Builder }

func (v *recordingVisitor) EnterValue(depth int, name string) bool {
	fmt.Fprintf(v, "<%d %s>", depth, name)
	return name != "skip"
}

func (v *recordingVisitor) LeaveValue(depth int, scalar string) {
	fmt.Fprintf(v, "%s</%d>", scalar, depth)
}

func scanInChunks(text string, chunkSize int) (events string, isValid bool) {
	var visitor recordingVisitor
	stream := Stream{Visitor: &visitor}
	for offset := 0; offset < len(text); offset += chunkSize {
		stream.Scan(text[offset:min(offset+chunkSize, len(text))])
		stream.Scan("")
	}
	isValid = stream.End()
	return visitor.String(), isValid
}

func TestStreamReportsSelectedValues(t *testing.T) {
	longString := `"` + strings.Repeat("x", MaxTokenSize-1) + `"`
	document := `{"\u0061":[1.5,"x"],"skip":{"b":[2]},"c":` + longString + `,` + longString + `:3,"d":null}`
	const expected = `<0 ><1 a><2 0>1.5</2><2 1>"x"</2></1><1 skip><1 c></1><1 d>null</1></0>`
	for _, chunkSize := range []int{1, 3, len(document)} {
		if actual, isValid := scanInChunks(document, chunkSize); actual != expected || !isValid {
			t.Errorf("chunks of %d bytes: events are %.200s and isValid is %t, expected %s", chunkSize, actual, isValid, expected)
		}
	}
}

func FuzzStream(f *testing.F) {
	for _, seed := range []string{
		"", "0", "-", "-01", "1.", "1e", "1E+2", "1.5e-3 ", "1 2", "tru", "null", "nulll", `"\u00e9\/"`, `"\u00g0"`, `"\x"`, "\"\n\"",
		`{"a":[{},[],false],"skip":{"b":"0123456789\""}}`, `{"a":1,}`, `[1,]`, `[}`, `{"a" 1}`, `{1:2}`, `{}}`,
		strings.Repeat("[", maxDepth) + strings.Repeat("]", maxDepth), strings.Repeat("[", maxDepth+1) + strings.Repeat("]", maxDepth+1),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		expectedEvents, _ := scanInChunks(text, len(text))
		expected := json.Valid([]byte(text))
		for _, chunkSize := range []int{1, 2, 11, len(text)} {
			if events, isValid := scanInChunks(text, chunkSize); isValid != expected || events != expectedEvents {
				t.Fatalf("%.80q in chunks of %d bytes: %t with %.200s, expected %t with %.200s", text, chunkSize, isValid, events, expected, expectedEvents)
			}
		}
	})
}
