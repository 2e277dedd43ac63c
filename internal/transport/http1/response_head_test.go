package http1

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
)

const (
	statusOK    = "HTTP/1.1 200 OK\r\n"
	chunkedOK   = statusOK + "Transfer-Encoding: chunked\r\n"
	chunkedBody = "\r\n2\r\nok\r\n0\r\n"
)

// describeResponse returns the fields, body and trailers of the response in src, and
// "close" if the connection cannot be reused.
func describeResponse(src io.Reader) (string, error) {
	var (
		head  ResponseHead
		body  Body
		parts []string
	)
	reader := bufio.NewReaderSize(src, 16)
	if err := head.Read(reader); err != nil {
		return "", err
	}
	for name, value := range head.All() {
		parts = append(parts, fmt.Sprintf("%s=%s", name, value))
	}
	body.Reset(reader, int64(head.ContentLength()))
	content, err := io.ReadAll(&body)
	parts = append(parts, string(content))
	for _, f := range body.Trailers() {
		parts = append(parts, f.Name+"="+f.Value)
	}
	if head.ConnectionClose() {
		parts = append(parts, "close")
	}
	return strings.Join(parts, "|"), err
}

var acceptedResponses = map[string]string{
	statusOK + "Content-Length: 2\r\ncontent-length: 02\r\n\r\nok!":                                                                       "Content-Length=2|ok",
	statusOK + "Content-Length: 2 , 2,\r\n\r\nok!":                                                                                        "Content-Length=2|ok",
	statusOK + "Content-Length\t: 2 \r\n\r\nok!":                                                                                          "Content-Length=2|ok",
	statusOK + "Transfer-Encoding: identity\r\nContent-Length: 2\r\n\r\nok!":                                                              "Content-Length=2|ok",
	"\r\nHTTP/1.1 200\nContent-Length: 2\n\nok\r\n\r\n":                                                                                   "Content-Length=2|ok",
	statusOK + "A: 1\nContent-Length: 2\r\n\nok":                                                                                          "A=1|Content-Length=2|ok",
	statusOK + "A: 1 \r\n\t 2\r\n \r\nB:\r\n 3\r\nC: \r\n\r\nok":                                                                          "A=1 2|B=3|C=|ok",
	statusOK + "Server: a\r\nContent-Type: b\r\nserver: c\r\nContent-Type: d\r\n\r\nok":                                                   "Server=a|Content-Type=b|server=c|Content-Type=d|ok",
	statusOK + "Content-Encoding: gzip,\r\n zstd\r\nA: 1\r\ncontent-encoding:\r\nContent-Encoding: br\r\n\r\nok":                          "Content-Encoding=gzip, zstd, br|A=1|ok",
	statusOK + "A(b: 1\r\n: 2\r\nC d: 3\r\n\r\nok":                                                                                        "ok|close",
	statusOK + "Connection: a\r\nConnection: b, Close\r\n\r\nok":                                                                          "Connection=a|Connection=b, Close|ok|close",
	"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok":                                                                                      "Content-Length=2|ok|close",
	"HTTP/1.0 200 OK\r\nConnection: a\r\nConnection: Keep-Alive\r\n\r\nok":                                                                "Connection=a|Connection=Keep-Alive|ok",
	"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n" + chunkedBody + "\r\n":                                  "Connection=keep-alive|ok|close",
	chunkedOK + "Transfer-Encoding: Chunked, chunked\r\n" + chunkedBody + "\r\n":                                                          "ok",
	chunkedOK + "Content-Length: 9\r\n" + chunkedBody + "\r\n":                                                                            "ok|close",
	chunkedOK + chunkedBody + "\n":                                                                                                        "ok",
	chunkedOK + chunkedBody + "a: 1\nb: 2\n 3\na: 4\n\n":                                                                                  "ok|A=1|B=2 3|A=4",
	chunkedOK + "Trailer: Content-Type\r\n" + chunkedBody + "Content-Type: a\r\n\r\n":                                                     "ok",
	chunkedOK + "Trailer: Content-Length, A, Host, B\r\n" + chunkedBody + "Set-Cookie: a\r\nA: 1\r\nX-Forwarded-For: b\r\nc d: 2\r\n\r\n": "Trailer=A, B|ok|A=1",
}

func TestUnambiguousResponsesAreAccepted(t *testing.T) {
	for text, expected := range acceptedResponses {
		for _, src := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
			if actual, err := describeResponse(src); err != nil || actual != expected {
				t.Errorf("%q: got %q, error %v; expected %q", text, actual, err, expected)
			}
		}
	}
}

func TestMalformedResponsesAreRejected(t *testing.T) {
	for text, expected := range map[string]error{
		statusOK + "Content-Length: 2, 3\r\n\r\n":                                    errUnequalContentLength,
		statusOK + "Content-Length: 0\r\nContent-Length: 2\r\n\r\n":                  errUnequalContentLength,
		statusOK + "Content-Length:\r\n\r\n":                                         errInvalidContentLength,
		statusOK + "Content-Length: +2\r\n\r\n":                                      errInvalidContentLength,
		statusOK + "Content-Length: ,2\r\n\r\n":                                      errInvalidContentLength,
		statusOK + "Content-Length: 2\r\n 2\r\n\r\n":                                 errInvalidContentLength,
		statusOK + "Content-Length: 9223372036854775808\r\n\r\n":                     errInvalidContentLength,
		statusOK + "Transfer-Encoding: gzip, chunked\r\n\r\n":                        errUnsupportedCoding,
		statusOK + "A: b\rSet-Cookie: c\r\n\r\n":                                     errInvalidFieldValue,
		statusOK + "A: \x00\r\n\r\n":                                                 errInvalidFieldValue,
		statusOK + " A: b\r\n\r\n":                                                   errFoldedLine,
		statusOK + "A\r\n\r\n":                                                       errMissingColon,
		statusOK + "A: b\r\n":                                                        io.ErrUnexpectedEOF,
		statusOK + "A: " + strings.Repeat("b", MaxHeadBytes):                         errSectionTooLarge,
		strings.Repeat("\n", MaxHeadBytes+1):                                         errSectionTooLarge,
		"HTTP/1.1 +20 OK\r\n\r\n":                                                    errInvalidStatusLine,
		chunkedOK + chunkedBody:                                                      io.ErrUnexpectedEOF,
		chunkedOK + chunkedBody + strings.Repeat("A: b\r\n", maxTrailers+1) + "\r\n": errTooManyTrailers,
		chunkedOK + chunkedBody + "A: " + strings.Repeat("b", maxTrailerBytes):       errSectionTooLarge,
	} {
		if _, err := describeResponse(strings.NewReader(text)); !errors.Is(err, expected) {
			t.Errorf("%.80q: error %v, expected %v", text, err, expected)
		}
	}
}

func TestShrinkReleasesOnlyLargeHeads(t *testing.T) {
	var head ResponseHead
	src := strings.NewReader("")
	reader := bufio.NewReader(src)
	readAndShrink := func(text string) {
		src.Reset(text)
		if err := head.Read(reader); err != nil {
			t.Fatal(err)
		}
		head.Shrink()
	}
	for _, fields := range []string{"A: " + strings.Repeat("b", 60<<10) + "\r\n", strings.Repeat("A:\r\n", 1000)} {
		readAndShrink(statusOK + fields + "\r\n")
		if retainedCount := cap(head.section.text) + cap(head.section.fields) + cap(head.statusMessage); retainedCount != 0 {
			t.Errorf("%.20q: the retained capacity is %d, expected 0", fields, retainedCount)
		}
	}
	const typicalHead = statusOK + "Content-Length: 2\r\nConnection: keep-alive\r\nServer: a\r\n\r\n"
	if allocationCount := testing.AllocsPerRun(10, func() { readAndShrink(typicalHead) }); allocationCount != 0 {
		t.Errorf("a typical head allocates %v times, expected 0", allocationCount)
	}
}

// Where both parsers accept an HTTP/1.1 head, they must agree on its framing and values.
func FuzzResponseHeadAgreesWithNetHTTP(f *testing.F) {
	for text := range acceptedResponses {
		f.Add(strings.TrimPrefix(text, statusOK))
	}
	f.Fuzz(func(t *testing.T, fields string) {
		var head ResponseHead
		if head.Read(bufio.NewReader(strings.NewReader(statusOK+fields))) != nil {
			return
		}
		res, err := http.ReadResponse(bufio.NewReader(strings.NewReader(statusOK+fields)), nil)
		if err != nil {
			return
		}
		defer res.Body.Close()
		for name := range res.Header {
			if strings.Contains(name, " ") {
				return // net/http does not remove whitespace before the colon
			}
		}
		expectedLength := int(res.ContentLength)
		if expectedLength < 0 && res.TransferEncoding == nil {
			expectedLength = LengthUntilClose
		}
		if head.ContentLength() != expectedLength {
			t.Errorf("ContentLength() = %d, expected %d", head.ContentLength(), expectedLength)
		}
		var actualWords []string
		for name, value := range head.All() {
			if bytes.EqualFold(name, []byte("A")) {
				actualWords = append(actualWords, strings.Fields(string(value))...)
			}
		}
		if expectedWords := strings.Fields(strings.Join(res.Header["A"], " ")); !slices.Equal(actualWords, expectedWords) {
			t.Errorf("field A = %q, expected %q", actualWords, expectedWords)
		}
	})
}

func TestInvalidStatusLineFailsWithoutFurtherReads(t *testing.T) {
	for _, line := range []string{"HTTP/1.1 abc\r\n", "ERR\n", "SSH-2.0-OpenSSH_9.2\r\n"} {
		failOnRead := readerFunc(func([]byte) (int, error) {
			t.Errorf("read again after %q, expected a parse error", line)
			return 0, io.EOF
		})
		if err := new(ResponseHead).Read(bufio.NewReader(io.MultiReader(strings.NewReader(line), failOnRead))); err == nil {
			t.Errorf("%q was parsed as a response, expected an error", line)
		}
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestRequestTrailersAreStrict(t *testing.T) {
	for section, expected := range map[string]error{
		"Content-Type: a\r\n\r\n":        nil,
		"\n":                             errBareLF,
		"A: b\n\r\n":                     errBareLF,
		"A: b\r\n\n":                     errBareLF,
		"A: b\r\n \r\n\r\n":              errFoldedLine,
		"Content-Length: 1\r\n\r\n":      errAmbiguousTrailer,
		"GET http://a/ HTTP/1.1\r\n\r\n": errAmbiguousTrailer,
	} {
		body := Body{RequireCRLF: true}
		body.Reset(bufio.NewReader(strings.NewReader("0\r\n"+section)), LengthChunked)
		if _, err := io.ReadAll(&body); !errors.Is(err, expected) || len(body.Trailers()) > 0 {
			t.Errorf("%q: error %v, trailers %v; expected %v and none", section, err, body.Trailers(), expected)
		}
	}
}

func TestIsValidFieldLineChecksEveryByte(t *testing.T) {
	for index := range 20 {
		for value := range 256 {
			line := bytes.Repeat([]byte(" ~"), 10)
			line[index] = byte(value)
			if expected := value == '\t' || value >= ' ' && value != 0x7f; isValidFieldLine(line) != expected {
				t.Errorf("isValidFieldLine(%q) = %t, expected %t", line, !expected, expected)
			}
		}
	}
}
