package body

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
)

// FuzzTapAgreesWithFindJSON splits a document at every offset.
func FuzzTapAgreesWithFindJSON(f *testing.F) {
	for _, seed := range []string{
		`{"a":{"b":12.5e+1,"c":[1,{"b":2}]},"z":"\u00e9\n"}`, `{"A":{"\u0062":" x "},"a":{"b":"x"}}`,
		`{"a":[true,{"b":null},-0]}`, `{"a":{"b":1},"a":{"b":2}}`, `{"a":1}x`, `{"a":{"b":1},"a":{}}`,
	} {
		f.Add(seed)
	}
	fields := []Field{{"a"}, {"a", "b"}, {"a", "0"}, {"a", "c", "1", "b"}, {"z"}}
	f.Fuzz(func(t *testing.T, document string) {
		if !strings.HasPrefix(document, "{") || len(document) > 200 {
			t.Skip()
		}
		expected := make([]string, len(fields))
		for i, field := range fields {
			if json.Valid([]byte(document)) {
				expected[i] = FindJSON(document, field).Text
			}
		}
		for offset := range len(document) {
			tap, buffer := NewTap(fields, "application/json", "", nil), []byte(document)
			_, _ = tap.Write(buffer[:offset])
			clear(buffer[:offset])
			_, _ = tap.Write(buffer[offset:])
			if actual := tap.End(); !slices.Equal(actual, expected) {
				t.Fatalf("%q split at %d: got %q, expected %q", document, offset, actual, expected)
			}
		}
	})
}

func FuzzTapIsIndependentOfChunkSize(f *testing.F) {
	for _, seed := range []string{`[  :: ,{"0":1},2]`, "\ufeffdata: {\"0\":\r\ndata:1}\r\r: x\ndata: [DONE]\n\n", "{\"0\":1}\n\xef{}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		for _, contentType := range []string{"application/json", "application/x-ndjson", "text/event-stream"} {
			scanContent := func(chunkSize int) string {
				tap := NewTap([]Field{{"0"}, {"1", "0"}}, contentType, "", nil)
				for chunk := range slices.Chunk([]byte(content), chunkSize) {
					_, _ = tap.Write(chunk)
				}
				return fmt.Sprintf("%q %t", tap.End(), tap.HasFinalEvent())
			}
			for chunkSize := 1; chunkSize <= 7; chunkSize++ {
				if actual, expected := scanContent(chunkSize), scanContent(len(content)+1); actual != expected {
					t.Fatalf("%q as %s in chunks of %d bytes: got %s, expected %s", content, contentType, chunkSize, actual, expected)
				}
			}
		}
	})
}

func TestTapSelectsArrayElementByIndex(t *testing.T) {
	const document = `[{"n":1},{"n":2},7,{"n":3}]`
	for path, expected := range map[string]string{"0.n": "1", "1.n": "2", "2": "7", "01.n": "", "4.n": "", "n": "3"} {
		if actual := tapJSONField(document, strings.Split(path, ".")); actual != expected {
			t.Errorf("%s is %q, expected %q", path, actual, expected)
		}
	}
}

func TestTapFindsFinalEvent(t *testing.T) {
	const eventStream = "text/event-stream"
	for _, c := range []struct {
		contentType, content string
		expected             bool
	}{
		{eventStream, "data: {}\n\ndata: [DONE]\n\n: keep-alive\n\n", true},
		{eventStream, "data: [DONE]\n", true},
		{eventStream, "data: {\"type\":\"response.failed\"}\n\n", true},
		{eventStream, "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n", true},
		{eventStream, "data: {\"type\":\"response.completed\",\"response\":{}}\n\n", true},
		{"application/json", `[{}]`, true},
		{eventStream, "data: {\"type\":\"response.completed\",\"response\":{", false},
		{eventStream, "data: {\"text\":\"[DONE]\",\"delta\":{\"type\":\"message_stop\"}}\n\n", false},
		{eventStream, "data: [DONE]\n\ndata: {", false},
		{"application/json", `[{"a":[]}`, false},
	} {
		var unterminated bytes.Buffer
		compressor := gzip.NewWriter(&unterminated)
		_, _ = io.WriteString(compressor, c.content)
		_ = compressor.Flush()
		for encoding, raw := range map[string]string{"": c.content, "gzip": unterminated.String()} {
			tap := NewTap([]Field{{"n"}}, c.contentType, encoding, nil)
			_, _ = io.WriteString(tap, raw)
			if actual := tap.HasFinalEvent(); actual != c.expected {
				t.Errorf("%q in encoding %q: HasFinalEvent is %t, expected %t", c.content, encoding, actual, c.expected)
			}
		}
	}
}
