package http1

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/transport/httpheader"
)

type writeRecorder struct {
	writes []string
	err    error
}

func (r *writeRecorder) Write(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	r.writes = append(r.writes, string(p))
	return len(p), nil
}

func TestWriterFramesEachPartInOneWrite(t *testing.T) {
	dst, fields := &writeRecorder{}, httpheader.List{{Name: "a", Value: "b"}}
	w := Writer{Dst: dst}
	sendBody := func(data string, isLast bool) {
		if err := w.SendBody([]byte(data), isLast, fields); err != nil || w.buffer != nil {
			t.Fatalf("SendBody(%q) = %v, holds a buffer: %t", data, err, w.buffer != nil)
		}
	}
	w.BufferResponseHead(200, "OK", nil, true)
	sendBody("", false)
	sendBody("0123456789abcdef", false)
	sendBody("", false) // an empty chunk would end the body
	sendBody("x", true)
	w.BufferRequestHead(RequestLine{Method: "PUT", BasePath: "/base", Path: "/p", QuerySuffix: "?q"}, "h", fields, false)
	sendBody("body", true)
	expected := []string{
		"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "10\r\n0123456789abcdef\r\n", "1\r\nx\r\n0\r\na: b\r\n\r\n",
		"PUT /base/p?q HTTP/1.1\r\nHost: h\r\na: b\r\n\r\nbody",
	}
	if !slices.Equal(dst.writes, expected) {
		t.Errorf("writes %q, expected %q", dst.writes, expected)
	}
}

func TestWriterSendsPartsAboveBufferSizeAndReportsErrors(t *testing.T) {
	value := strings.Repeat("v", 0x5000)
	fields := httpheader.List{{Name: "a", Value: value}}
	// The second message may reuse the pooled buffer of the failed first message.
	for _, expectedErr := range []error{io.ErrClosedPipe, nil} {
		dst := &writeRecorder{err: expectedErr}
		w := Writer{Dst: dst}
		w.BufferResponseHead(200, "", fields, true)
		if err := w.SendBody([]byte(value), true, fields); !errors.Is(err, expectedErr) {
			t.Errorf("SendBody = %v, expected %v", err, expectedErr)
		}
		expected := "HTTP/1.1 200 \r\nTransfer-Encoding: chunked\r\na: " + value + "\r\n\r\n5000\r\n" + value + "\r\n0\r\na: " + value + "\r\n\r\n"
		if actual := strings.Join(dst.writes, ""); expectedErr == nil && actual != expected {
			t.Errorf("sent %d bytes that differ from the expected %d", len(actual), len(expected))
		}
	}
}
