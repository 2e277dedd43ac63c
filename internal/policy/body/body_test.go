package body

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	brrr "github.com/molecule-man/go-brrr"
)

var encoders = []struct {
	name      string
	newWriter func(io.Writer) (io.WriteCloser, error)
}{
	{"GZIP", func(w io.Writer) (io.WriteCloser, error) { return gzip.NewWriter(w), nil }},
	{"deflate", func(w io.Writer) (io.WriteCloser, error) { return zlib.NewWriter(w), nil }},
	{"deflate", func(w io.Writer) (io.WriteCloser, error) { return flate.NewWriter(w, 5) }},
	{"zstd", func(w io.Writer) (io.WriteCloser, error) { return zstd.NewWriter(w) }},
	{"br", func(w io.Writer) (io.WriteCloser, error) { return brrr.NewWriter(w, 4) }},
}

// forEachEncoding calls test with text uncompressed and in each supported encoding.
func forEachEncoding(t *testing.T, text string, test func(encoding string, raw []byte)) {
	t.Helper()
	test("identity", []byte(text))
	for _, encoder := range encoders {
		var raw bytes.Buffer
		w, err := encoder.newWriter(&raw)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := io.WriteString(w, text); errors.Join(err, w.Close()) != nil {
			t.Fatal(err)
		}
		test(encoder.name, raw.Bytes())
	}
}

func TestRequestFields(t *testing.T) {
	const (
		form, multipartForm = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
		partHeader          = "--b\r\nContent-Disposition: form-data; name=\"a[b]\"\r\n\r\n"
	)
	for _, c := range []struct{ contentType, content, expected string }{
		{"application/json", `{"pad":"` + strings.Repeat(" ", 100_000) + `","a":{"b":"x"}}`, "x"},
		{"application/vnd.api+json; charset=UTF-8", "\ufeff" + `{"A":{"\u0062":1.0e2}}`, "100"},
		{"application/json", `{"a":{"b":"x","b":"x"}}`, "x"},
		{"application/json", `{"a":"text"}`, ""},
		{"application/json", `{"a":{"b":"x"},"A":{}}`, "more than once"},
		{"application/json", `{"a":{"b":null,"B":"x"}}`, "more than once"},
		{"application/json", `{"a":{"b":{}}}`, "single value"},
		{"application/json", strings.Repeat("[", 100_000), "not valid JSON"},
		{"text/plain", "\xff\xfe{\x00}\x00", "not valid JSON"},
		{"application/json; charset=utf-7", `{}`, "not in UTF-8"},
		{"image/png", "\x89PNG", ""},
		{form, `{"a":{"b":"x"}}`, "x"},
		{form, `{"a":{"b":"x"},"pad":"&a.b=y&"}`, "more than once"},
		{form, "z=%&a%5Bb%5D=x+y", "x y"},
		{form, "a[b][]=x", "single value"},
		{multipartForm, partHeader + "x\r\n--b--\r\n", "x"},
		{multipartForm, partHeader + "x\r\n" + partHeader + "y\r\n--b--\r\n", "more than once"},
		{multipartForm, partHeader + "x", "not a valid multipart"},
	} {
		forEachEncoding(t, c.content, func(encoding string, raw []byte) {
			values, size, err := Request{Raw: raw, ContentType: c.contentType, Encoding: encoding}.Read([]Field{{"a", "b"}}, 1<<20)
			if err != nil || size != int64(len(c.content)) {
				t.Fatalf("%.40q in %s: %d bytes, %v", c.content, encoding, size, err)
			}
			if v := values[0]; v.Err == nil && v.Text != c.expected || v.Err != nil && (len(c.expected) < 5 || !strings.Contains(v.Err.Error(), c.expected)) {
				t.Errorf("%.40q in %s: got %+v, expected %q", c.content, encoding, v, c.expected)
			}
		})
	}
}

func TestSizeLimitAppliesAfterDecompression(t *testing.T) {
	forEachEncoding(t, strings.Repeat(" ", 1<<20), func(encoding string, raw []byte) {
		if !IsEncoded(encoding) {
			return
		}
		if _, _, err := (Request{Raw: raw, Encoding: encoding}).Read(nil, 1<<20-1); !errors.Is(err, ErrTooLarge) {
			t.Errorf("%s: %v", encoding, err)
		}
		if _, _, err := (Request{Raw: raw[:len(raw)/2], Encoding: encoding}).Read(nil, 1<<20); err == nil {
			t.Errorf("%s: expected an error for a truncated body", encoding)
		}
	})
}

func TestCompressionRatioLimitAllowsRepetitiveJSON(t *testing.T) {
	var records strings.Builder
	for i := 0; records.Len() <= ratioExemptBytes; i++ {
		fmt.Fprintf(&records, `{"id":%d,"level":"info","service":"checkout","region":"eu-west-1","message":"the request was handled"},`, i)
	}
	for content, expected := range map[string]error{
		records.String():                        nil,
		strings.Repeat(" ", ratioExemptBytes):   nil,
		strings.Repeat(" ", ratioExemptBytes+1): ErrCompressionRatio,
	} {
		forEachEncoding(t, content, func(encoding string, raw []byte) {
			if _, _, err := (Request{Raw: raw, Encoding: encoding}).Read(nil, 64<<20); IsEncoded(encoding) && !errors.Is(err, expected) {
				t.Errorf("%d bytes as %d of %s: got %v, expected %v", len(content), len(raw), encoding, err, expected)
			}
		})
	}
}

func TestTap(t *testing.T) {
	const eventStream = "text/event-stream; charset=utf-8"
	for _, c := range []struct{ contentType, content, expectedIn, expectedOut string }{
		{"application/json", "{\n\"usage\": {\"in\": 3,\n\"out\": 4}}", "3", "4"},
		{"application/json", `{"usage":{"in":3,"out":4`, "", ""},
		{"text/plain", "\ufeff" + strings.Repeat("\n", 100) + `{"usage":{"in":3}}`, "3", ""},
		{"application/json", "\ufeff [{\"usage\":{\"in\":3,\"out\":100}}\r\n,\n{\"usage\":{\"out\":3000}}\n]\n", "3", "3000"},
		{"application/json", `[{"text":"\\\"],}\\","a":[[1],{}],"usage":{"out":7}},1,"]",{"text":"{\"usage\":{\"out\":8}}"}]`, "", "7"},
		{"application/json", `[{"usage":{"out":100}},{"usage":{"out":30`, "", "100"},
		{"application/json", `[{"usage":{"out":100}}],{"usage":{"out":1}}`, "", "100"},
		{"application/json", `[]`, "", ""},
		{"application/x-ndjson", "{\"usage\":{\"out\":1}}\n{\"usage\":{\"out\":2}}", "", "2"},
		{eventStream, "event: start\ndata: {\"usage\":{\"in\":3,\"out\":1}}\n\n: usage\ndata:{\"usage\":{\"out\":9}}\n\ndata: [DONE]\n\n", "3", "9"},
		{eventStream, "data: {\"usage\":\r\ndata: {\"out\":5}}\r\n\r\ndata: {\"usage\":null}\r\r", "", "5"},
		{eventStream, "data: {\"usage\":{\"out\":50}}\n\ndata: {\"usage\":{\"out\":6", "", "50"},
	} {
		forEachEncoding(t, c.content, func(encoding string, raw []byte) {
			for _, size := range []int{1, 7, len(raw)} {
				tap := NewTap([]Field{{"usage", "in"}, {"usage", "out"}}, c.contentType, encoding, nil)
				for chunk := range slices.Chunk(raw, size) {
					_, _ = tap.Write(chunk)
				}
				if actual := tap.End(); actual[0] != c.expectedIn || actual[1] != c.expectedOut {
					t.Errorf("%q in %s, %d bytes at a time: got %q", c.content, encoding, size, actual)
				}
			}
		})
	}
}

func TestTapIgnoresUndecodableBody(t *testing.T) {
	for _, encoding := range []string{"gzip", "unknown"} {
		tap := NewTap([]Field{{"n"}}, "application/json", encoding, nil)
		for range 1000 {
			if n, err := tap.Write([]byte(`{"n":1}`)); n != 7 || err != nil {
				t.Fatalf("%s: wrote %d, %v", encoding, n, err)
			}
		}
		if actual := tap.End(); actual[0] != "" {
			t.Errorf("%s: got %q", encoding, actual)
		}
	}
}
