package accesslog

import (
	"cmp"
	"errors"
	"strings"

	"github.com/weir/weir/internal/transport/netaddr"
)

var (
	errFormat           = errors.New("it is not in the common, combined, ALB or JSON format")
	errArray            = errors.New("the line is a JSON array; convert it to one object per line with jq -c '.[]'")
	errNoTime           = errors.New("it has no time (for JSON, name its key with --field time=KEY)")
	errTime             = errors.New("the timestamp is invalid or out of range")
	errNoAddress        = errors.New("the client address is missing (for JSON, set its key with --field ip=KEY)")
	errAddress          = errors.New("the client address is not an IP address")
	errNoRequest        = errors.New("the method or path is missing (for JSON, set their keys with --field method=KEY and --field path=KEY)")
	errRequest          = errors.New("the request has an invalid method or path")
	errTruncatedRequest = errors.New("the request line is truncated")
	errTruncatedJSON    = errors.New("the JSON is truncated or malformed, and lacks a valid time, address or request")
)

// A parser parses lines sequentially. It allocates only to unescape values.
type parser struct {
	*schema
	fields      []string
	priorities  []int // by field index: the priority of the JSON key that set the field
	minuteCache minuteCache
}

func (s *schema) newParser() *parser {
	return &parser{schema: s, fields: make([]string, len(s.fieldNames)), priorities: make([]int, len(s.fieldNames))}
}

// parseLine parses a non-empty line. The string fields of the record are stored in
// p.fields, and may alias line.
func (p *parser) parseLine(line string) (record, error) {
	clear(p.fields)
	if line == "[" || strings.HasPrefix(line, "[{") {
		return record{}, errArray
	}
	if line[0] != '{' {
		if err := p.splitText(line); err != nil {
			return record{}, err
		}
		return p.buildRecord()
	}
	clear(p.priorities)
	complete := p.readObject(line, 0, &p.keys) >= 0
	r, err := p.buildRecord()
	if err != nil && !complete {
		err = errTruncatedJSON
	}
	return r, err
}

// setField stores value and returns true, unless field is -1 (not requested) or
// value is a placeholder for an absent value.
func (p *parser) setField(field int, value string) bool {
	if field < 0 || value == "" || value == "-" || value == "REDACTED" {
		return false
	}
	p.fields[field] = value
	return true
}

func (p *parser) buildRecord() (r record, err error) {
	f := p.fields
	if r.time, err = p.readTime(f[fieldTime]); err != nil {
		return r, err
	}
	if r.address, err = p.readAddress(f[fieldAddress]); err != nil {
		return r, err
	}
	r.status = readStatus(f[fieldStatus])
	return r, p.readRequest()
}

// readStatus returns 0 if text is not a three-digit status code. It accepts "200.0",
// which loggers that encode all numbers as floats write.
func readStatus(text string) uint16 {
	if s := strings.TrimSuffix(strings.Trim(text, `"`), ".0"); len(s) == 3 && isDigits(s) {
		return uint16(s[0]-'0')*100 + uint16(s[1]-'0')*10 + uint16(s[2]-'0')
	}
	return 0
}

func (p *parser) readAddress(text string) ([16]byte, error) {
	if text == "" {
		return [16]byte{}, errNoAddress
	}
	if strings.IndexByte(text, ',') >= 0 { // an X-Forwarded-For list, whose last hop is the most trustworthy
		p.fields[fieldForwardedFor] = text
		text = strings.TrimSpace(text[strings.LastIndexByte(text, ',')+1:])
	}
	address, ok := netaddr.Parse(text)
	if !ok {
		return [16]byte{}, errAddress
	}
	return address.As16(), nil
}

func (p *parser) readRequest() error {
	f := p.fields
	method, rest, _ := strings.Cut(f[fieldRequest], " ")
	target, _, _ := strings.Cut(strings.TrimLeft(rest, " "), " ")
	method, target = cmp.Or(f[fieldMethod], method), cmp.Or(f[fieldPath], target)
	if f[fieldRequest] == "" && (method == "" || target == "") {
		return errNoRequest
	}
	path, query, _ := strings.Cut(target, "?")
	switch {
	case !isMethod(method) || path == "":
		return errRequest
	case path[0] != '/' && path != "*" && method != "CONNECT":
		_, location, isURL := strings.Cut(path, "://")
		if !isURL {
			return errRequest
		}
		f[fieldHost], _, _ = strings.Cut(location, "/")
		path = cmp.Or(location[len(f[fieldHost]):], "/")
	}
	f[fieldMethod], f[fieldPath], f[fieldQuery] = method, path, cmp.Or(query, strings.TrimPrefix(f[fieldQuery], "?"))
	return nil
}

func isMethod(text string) bool {
	for _, c := range []byte(text) {
		if lower := c | 0x20; (lower < 'a' || lower > 'z') && c != '-' && c != '_' {
			return false
		}
	}
	return text != ""
}

func isDigits(text string) bool {
	for _, c := range []byte(text) {
		if c < '0' || c > '9' {
			return false
		}
	}
	return text != ""
}
