package http2

import (
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2/hpack"

	"github.com/weir/weir/internal/transport/httpheader"
)

// A Request is the head of a well-formed request.
type Request struct {
	Method string
	// Authority is :authority or, without it, the Host field.
	Authority string
	// Target is :path, which is "*" or starts with a slash. It is empty for CONNECT.
	Target string
	// Header has canonical names and one Cookie field. It has neither Host nor Content-Length.
	Header httpheader.List
	// ContentLength is -1 if the body's length is unknown.
	ContentLength int64
	// HasContentLength reports whether the client sent Content-Length.
	HasContentLength bool
	// IsTooLarge is set if the head exceeds MaxHeaderListSize. The other fields are then incomplete.
	IsTooLarge bool
}

const (
	initialTableSize = 4096
	// A connection caches up to maxCachedNames field names of at most maxCachedNameSize bytes each.
	maxCachedNames    = 48
	maxCachedNameSize = 48
)

// The bits of section.pseudoMask.
const (
	methodBit = 1 << iota
	schemeBit
	authorityBit
	pathBit
)

// A headerBlock describes the block that is being received.
type headerBlock struct {
	streamID                      uint32
	endsStream, hasSelfDependency bool
	fragments                     []byte
}

// A headerDecoder decodes and validates one header or trailer section at a time.
type headerDecoder struct {
	hpack *hpack.Decoder
	// canonicalNames maps previously decoded valid field names to their canonical form.
	canonicalNames map[string]string
	block          headerBlock
	section
}

// A section is the result of decoding one block.
type section struct {
	request     Request
	scheme      string
	host        string
	cookies     []string
	size        int
	pseudoMask  uint8 // one bit for each pseudo-header field that was decoded
	hasRegular  bool
	isMalformed bool
}

func (d *headerDecoder) init() {
	d.hpack = hpack.NewDecoder(initialTableSize, d.addField)
	d.canonicalNames = make(map[string]string)
}

func (d *headerDecoder) decodeBlock(encoded []byte) error {
	d.hpack.SetEmitEnabled(true)
	if _, err := d.hpack.Write(encoded); err != nil {
		return err
	}
	return d.hpack.Close()
}

var staticFieldBlock = []byte{0x82} // ":method: GET"

// releaseInput makes the HPACK decoder drop its reference to the last block, by decoding
// staticFieldBlock, which changes no state.
func (d *headerDecoder) releaseInput() {
	d.hpack.SetEmitEnabled(false)
	_, _ = d.hpack.Write(staticFieldBlock)
	_ = d.hpack.Close()
}

func (d *headerDecoder) clearSection() {
	d.section = section{request: Request{Header: d.request.Header.Reset()}}
}

func (d *headerDecoder) addField(f hpack.HeaderField) {
	switch d.size += int(f.Size()); {
	case d.size > MaxHeaderListSize:
		d.request.IsTooLarge = true
	case !httpguts.ValidHeaderFieldValue(f.Value):
		d.isMalformed = true
	case f.IsPseudo():
		d.isMalformed = !d.addPseudoField(f.Name, f.Value)
	default:
		// An HTTP/1.1 upstream would trim the value, so limits must evaluate the trimmed value.
		d.hasRegular, d.isMalformed = true, !d.addRegularField(f.Name, textproto.TrimString(f.Value))
	}
	if d.isMalformed || d.request.IsTooLarge {
		d.hpack.SetEmitEnabled(false)
	}
}

func (d *headerDecoder) addPseudoField(name, value string) (isValid bool) {
	var bit uint8
	switch name {
	case ":method":
		bit, d.request.Method = methodBit, value
	case ":scheme":
		bit, d.scheme = schemeBit, value
	case ":authority":
		bit, d.request.Authority = authorityBit, value
	case ":path":
		bit, d.request.Target = pathBit, value
	}
	isValid = bit != 0 && d.pseudoMask&bit == 0 && !d.hasRegular
	d.pseudoMask |= bit
	return isValid
}

func (d *headerDecoder) addRegularField(name, value string) (isValid bool) {
	r := &d.request
	switch name {
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return false
	case "te":
		if !strings.EqualFold(value, "trailers") {
			return false
		}
	case "cookie":
		d.cookies = append(d.cookies, value)
		return true
	case "host":
		isValid, d.host = d.host == "", value
		return isValid
	case "content-length":
		length, err := strconv.ParseUint(value, 10, 63)
		isValid = err == nil && (!r.HasContentLength || r.ContentLength == int64(length))
		r.ContentLength, r.HasContentLength = int64(length), true
		return isValid
	}
	canonicalName, isCached := d.canonicalNames[name]
	if !isCached {
		if !httpguts.ValidHeaderFieldName(name) || strings.ToLower(name) != name {
			return false
		}
		canonicalName = textproto.CanonicalMIMEHeaderKey(name)
		if len(d.canonicalNames) < maxCachedNames && len(name) <= maxCachedNameSize {
			d.canonicalNames[name] = canonicalName
		}
	}
	r.Header.Add(canonicalName, value)
	return true
}

// validateRequest completes d.request, and reports whether it should be passed to a handler.
func (d *headerDecoder) validateRequest() bool {
	r := &d.request
	if !r.HasContentLength && !d.block.endsStream {
		r.ContentLength = -1
	}
	if r.Authority == "" {
		r.Authority = d.host
	}
	if len(d.cookies) > 0 {
		r.Header.Add("Cookie", strings.Join(d.cookies, "; "))
	}
	switch {
	case d.isMalformed || d.block.endsStream && r.ContentLength != 0:
		return false
	case r.IsTooLarge:
		return true
	case r.Method == http.MethodConnect:
		return r.Authority != "" && d.pseudoMask&(schemeBit|pathBit) == 0
	}
	return httpguts.ValidHeaderFieldName(r.Method) && (d.scheme == "https" || d.scheme == "http") &&
		(strings.HasPrefix(r.Target, "/") || r.Target == "*") && strings.IndexByte(r.Target, '\t') < 0
}
