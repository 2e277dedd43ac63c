package gateway

import (
	"net/http"
	"net/textproto"
	"net/url"
	"strings"

	"github.com/weir/weir/internal/transport/httpheader"
)

// This file builds the requests that are sent through net/http. net/http's goroutines may outlive
// the exchange, so strings that alias a connection's buffers are copied.

// buildNetHTTPRequest returns the request for x.target, without its body.
func (x *exchange) buildNetHTTPRequest() *http.Request {
	host := strings.Clone(x.getUpstreamHost())
	basePath, path := x.getUpstreamPath()
	req := &http.Request{
		Method: strings.Clone(x.method),
		URL:    buildVerbatimURL(host, strings.Clone(basePath+path), strings.Clone(x.querySuffix)),
		Host:   host,
		Header: buildVerbatimHeader(x.header),
	}
	if req.URL.Scheme, req.URL.Host = "http", x.target.Addr; x.target.Scheme == "https" {
		req.URL.Scheme = "https"
	}
	if req.ContentLength = x.contentLength; x.isChunked {
		req.ContentLength, req.Trailer = -1, x.getDeclaredTrailers()
	}
	return req
}

// getDeclaredTrailers returns the allowed names in the request's Trailer fields, as keys
// with nil values. net/http does not send undeclared trailers.
func (x *exchange) getDeclaredTrailers() (trailer http.Header) {
	for _, f := range x.header {
		if !f.Is("Trailer") {
			continue
		}
		for name := range strings.SplitSeq(f.Value, ",") {
			if name = strings.TrimSpace(name); name != "" && x.allowsTrailer(name) {
				if trailer == nil {
					trailer = make(http.Header)
				}
				trailer[http.CanonicalHeaderKey(strings.Clone(name))] = nil
			}
		}
	}
	return trailer
}

func setTrailerValues(declared http.Header, trailers httpheader.List) {
	for _, f := range trailers {
		if _, isDeclared := declared[http.CanonicalHeaderKey(f.Name)]; isDeclared {
			declared.Add(f.Name, f.Value)
		}
	}
}

// buildVerbatimURL returns a URL that net/http sends without escaping it again.
func buildVerbatimURL(host, path, querySuffix string) *url.URL {
	u := &url.URL{Opaque: path, RawQuery: strings.TrimPrefix(querySuffix, "?"), ForceQuery: querySuffix != ""}
	if strings.HasPrefix(path, "//") {
		// In Opaque, a leading "//" is parsed as an authority. RawPath is used unless path
		// has characters that net/http would escape, which requires the absolute form.
		u.Path, _ = url.PathUnescape(path)
		u.RawPath, u.Opaque = path, ""
		if u.EscapedPath() != path {
			u.Opaque = "//" + host + path
		}
	}
	return u
}

// buildVerbatimHeader converts fields to a header to which net/http adds no defaults.
func buildVerbatimHeader(fields httpheader.List) http.Header {
	header := make(http.Header, len(fields))
	copyFields(header, fields)
	header.Del("Trailer") // net/http generates it from Request.Trailer
	if _, ok := header["User-Agent"]; !ok {
		header["User-Agent"] = []string{""}
	}
	// Under their canonical names, these fields allow net/http to retry a POST.
	for _, name := range [...]string{"Idempotency-Key", "X-Idempotency-Key"} {
		if values, ok := header[name]; ok {
			delete(header, name)
			header[strings.ToLower(name)] = values
		}
	}
	return header
}

// copyFields adds the fields of src to dst in two allocations. It copies the strings,
// which may alias a connection's buffer.
func copyFields(dst http.Header, src httpheader.List) {
	byteCount := 0
	for _, f := range src {
		byteCount += len(f.Name) + len(f.Value)
	}
	var text strings.Builder
	text.Grow(byteCount)
	cloneString := func(s string) string {
		text.WriteString(s)
		return text.String()[text.Len()-len(s):]
	}
	values := make([]string, len(src))
	for i, f := range src {
		name := textproto.CanonicalMIMEHeaderKey(cloneString(f.Name))
		if values[i] = cloneString(f.Value); dst[name] == nil {
			dst[name] = values[i : i+1 : i+1]
		} else {
			dst[name] = append(dst[name], values[i])
		}
	}
}
