package body

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"runtime"
	"slices"
	"strings"

	"github.com/weir/weir/internal/jsonscan"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy/urlpath"
	"github.com/weir/weir/internal/zerocopy"
)

const maxMultipartParts = 10_000

// A body that decompresses to more than ratioExemptBytes may be at most
// maxCompressionRatio times its compressed size, so the work is proportional to the
// bytes that the client sent.
const (
	ratioExemptBytes    = 1 << 20
	maxCompressionRatio = 200
)

var (
	// ErrTooLarge is returned if the decompressed body exceeds the size limit.
	ErrTooLarge = errors.New("the body is too large once decompressed")
	// ErrCompressionRatio is returned if the body exceeds maxCompressionRatio.
	ErrCompressionRatio = fmt.Errorf("the body decompresses to over %d times its size; send it uncompressed", maxCompressionRatio)
)

// decompressionSemaphore bounds concurrent decompression, which is CPU-bound, so that a
// burst of small bodies does not exhaust the memory budget with decompressor windows.
var decompressionSemaphore = make(chan struct{}, runtime.GOMAXPROCS(0))

// A Request is a raw request body with its Content-Type and Content-Encoding.
type Request struct {
	Raw                   []byte
	ContentType, Encoding string
	// Account is charged for decompression. It may be nil; see [memorybudget.Reservation].
	Account *memorybudget.Account
}

// Read returns the values of fields and the decompressed size of the body. limit is the
// maximum decompressed size in bytes. Error messages are suitable for the client.
func (r Request) Read(fields []Field, limit int64) (values []Value, size int64, err error) {
	content := r.Raw
	if IsEncoded(r.Encoding) && len(content) > 0 {
		reservation := memorybudget.Reservation{Account: r.Account}
		defer reservation.Release()
		// A non-nil r.Account already includes r.Raw; otherwise r.Raw is reserved here.
		if r.Account == nil && !reservation.Grow(int64(cap(r.Raw))) {
			return nil, 0, ErrMemoryBudgetExceeded
		}
		decompressionSemaphore <- struct{}{}
		defer func() { <-decompressionSemaphore }()
		if content, err = r.decompressBody(limit, &reservation); err != nil {
			return nil, 0, err
		}
	}

	collector := fieldCollector{fields: fields, values: make([]Value, len(fields)), seen: make([]bool, len(fields))}
	if len(fields) > 0 && len(content) > 0 {
		// A parse error applies to each field; the size is still valid.
		if err := collector.scanContent(content, r.ContentType); err != nil {
			for i := range collector.values {
				collector.values[i] = Value{Err: fmt.Errorf("cannot be read: %w", err)}
			}
		}
	}
	return collector.values, int64(len(content)), nil
}

func (r Request) decompressBody(limit int64, reservation *memorybudget.Reservation) ([]byte, error) {
	var content []byte
	maxSize := min(limit, max(ratioExemptBytes, maxCompressionRatio*int64(len(r.Raw))))
	decompressor, err := newDecompressor(bytes.NewReader(r.Raw), r.Encoding, reservation)
	if err == nil {
		defer decompressor.Close()
		content, err = ReadAll(decompressor, -1, maxSize+1, reservation)
	}
	switch n := int64(len(content)); {
	case errors.Is(err, ErrUnknownEncoding), errors.Is(err, ErrMemoryBudgetExceeded):
		return nil, err
	case n > limit:
		return nil, ErrTooLarge
	case n > maxSize:
		return nil, ErrCompressionRatio
	case err != nil:
		return nil, errors.New("the body does not match its Content-Encoding")
	}
	return content, nil
}

type fieldCollector struct {
	fields []Field
	values []Value
	seen   []bool
}

func (f *fieldCollector) addValue(i int, v Value) {
	v.Text = strings.Clone(v.Text)
	f.values[i].Merge(v, !f.seen[i])
	f.seen[i] = true
}

// scanContent parses content as JSON if it starts like JSON, regardless of contentType,
// as many backends do. If contentType is a form type, it also parses it as a form.
func (f *fieldCollector) scanContent(content []byte, contentType string) error {
	mediaType, parameters, err := mime.ParseMediaType(contentType)
	if err != nil && contentType != "" {
		return errors.New("the Content-Type is malformed")
	}
	if !slices.Contains([]string{"", "utf-8", "utf8", "us-ascii", "iso-8859-1"}, strings.ToLower(parameters["charset"])) {
		return errors.New("the body is not in UTF-8")
	}
	trimmed := bytes.TrimLeft(content, " \t\r\n\x00\ufeff\xfe\xff") // also detects JSON in UTF-16 and UTF-32
	if strings.HasSuffix(mediaType, "json") || len(trimmed) > 0 && trimmed[0] == '{' {
		document := strings.TrimPrefix(zerocopy.String(content), "\ufeff")
		if !jsonscan.Valid(document) {
			return errors.New("the body is not valid JSON")
		}
		for i, field := range f.fields {
			if v := FindJSON(document, field); v != (Value{}) {
				f.addValue(i, v)
			}
		}
	}
	switch mediaType {
	case "application/x-www-form-urlencoded", "":
		for pair := range strings.SplitSeq(zerocopy.String(content), "&") {
			name, value, _ := strings.Cut(pair, "=")
			f.scanFormField(UnescapeForm(name), func() string { return UnescapeForm(value) })
		}
	case "multipart/form-data":
		return f.scanMultipart(multipart.NewReader(bytes.NewReader(content), parameters["boundary"]))
	}
	return nil
}

func (f *fieldCollector) scanMultipart(parts *multipart.Reader) error {
	for range maxMultipartParts {
		part, err := parts.NextPart()
		if err == io.EOF { // not errors.Is: a truncated form returns a wrapped io.EOF
			return nil
		}
		if err != nil || part.FormName() == "" {
			return errors.New("the body is not a valid multipart form")
		}
		f.scanFormField(part.FormName(), func() string {
			value, _ := io.ReadAll(part) // the next NextPart call returns the same error
			return zerocopy.String(value)
		})
	}
	return fmt.Errorf("the form has more than %d parts", maxMultipartParts)
}

var bracketReplacer = strings.NewReplacer("[", ".", "]", "")

// scanFormField records one form field. The names a.b and a[b] are equivalent.
func (f *fieldCollector) scanFormField(name string, readValue func() string) {
	if name = strings.TrimSpace(name); strings.IndexByte(name, '[') >= 0 {
		name = bracketReplacer.Replace(name)
	}
	var value *Value
	for i, field := range f.fields {
		rest, matches, nested := name, true, false
		for _, segment := range field {
			var part string
			part, rest, nested = strings.Cut(rest, ".")
			matches = matches && strings.EqualFold(part, segment)
		}
		switch {
		case !matches:
		case nested:
			f.addValue(i, Value{Err: ErrNotScalar})
		default:
			if value == nil {
				value = &Value{Text: strings.TrimSpace(readValue())}
			}
			f.addValue(i, *value)
		}
	}
}

// UnescapeForm decodes a name or a value in a URL-encoded form or a query string.
func UnescapeForm(text string) string {
	return urlpath.Unescape(strings.ReplaceAll(text, "+", " "))
}
