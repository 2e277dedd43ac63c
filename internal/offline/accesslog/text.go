package accesslog

import (
	"strconv"
	"strings"

	"github.com/weir/weir/internal/jsonscan"
	"github.com/weir/weir/internal/transport/netaddr"
)

// A fieldScanner is the unread remainder of a line of whitespace-separated fields.
type fieldScanner string

func (s *fieldScanner) skipWhitespace() {
	for *s != "" && ((*s)[0] == ' ' || (*s)[0] == '\t') {
		*s = (*s)[1:]
	}
}

func (s *fieldScanner) readField() string {
	s.skipWhitespace()
	text, end := string(*s), 0
	for end < len(text) && text[end] != ' ' && text[end] != '\t' {
		end++
	}
	*s = fieldScanner(text[end:])
	return text[:end]
}

// readQuotedField returns the next field, unescaped, if it starts with a double
// quote. complete reports whether the closing quote was found.
func (s *fieldScanner) readQuotedField() (text string, complete bool) {
	s.skipWhitespace()
	if text = string(*s); !strings.HasPrefix(text, `"`) {
		return "", false
	}
	end := jsonscan.FindClosingQuote(text, 1)
	if end < 0 {
		*s = ""
		return unescapeField(text[1:]), false
	}
	*s = fieldScanner(text[end+1:])
	return unescapeField(text[1:end]), true
}

// unescapeField decodes the \" and \xHH escapes that Apache and nginx write.
func unescapeField(text string) string {
	if strings.IndexByte(text, '\\') < 0 {
		return text
	}
	unescaped := make([]byte, 0, len(text))
	for text != "" {
		c, rest := text[0], text[1:]
		if c == '\\' {
			if r, multibyte, tail, err := strconv.UnquoteChar(text, '"'); err == nil && !multibyte {
				c, rest = byte(r), tail
			}
		}
		unescaped, text = append(unescaped, c), rest
	}
	return string(unescaped)
}

func (p *parser) splitText(line string) error {
	s := fieldScanner(line)
	switch firstField := s.readField(); firstField {
	case "http", "https", "h2", "grpcs", "ws", "wss":
		return p.splitALB(s)
	default:
		return p.splitCommon(firstField, s)
	}
}

// splitCommon parses the Common Log Format and its extensions:
//
//	[host] client ident user [time] "request" status size ["referer" "agent" ["forwarded for"]] ...
func (p *parser) splitCommon(client string, s fieldScanner) error {
	prefix, rest, _ := strings.Cut(string(s), "[")
	timestamp, rest, ok := strings.Cut(rest, "]")
	if !ok {
		return errFormat
	}
	s = fieldScanner(prefix)
	if secondField := s.readField(); len(secondField) > 1 {
		if _, isAddress := netaddr.Parse(secondField); isAddress {
			p.fields[fieldHost], client = client, secondField
		}
	}
	p.fields[fieldAddress], p.fields[fieldTime], s = client, timestamp, fieldScanner(rest)
	if err := p.scanRequest(&s); err != nil {
		return err
	}
	p.fields[fieldStatus] = s.readField()
	s.readField()
	for _, field := range [...]int{p.refererIndex, p.userAgentIndex, fieldForwardedFor} {
		if text, complete := s.readQuotedField(); complete {
			p.setField(field, text)
		}
	}
	return nil
}

// splitALB parses an AWS Application Load Balancer line, after the type field:
//
//	time balancer client:port target:port 3×duration status status 2×size "request" "agent" ...
func (p *parser) splitALB(s fieldScanner) error {
	var fields [11]string
	for i := range fields {
		fields[i] = s.readField()
	}
	p.fields[fieldTime], p.fields[fieldStatus] = fields[0], fields[7]
	// The port follows the last colon, even in an IPv6 address without brackets.
	p.fields[fieldAddress] = fields[2][:max(strings.LastIndexByte(fields[2], ':'), 0)]
	if err := p.scanRequest(&s); err != nil {
		return err
	}
	if userAgent, complete := s.readQuotedField(); complete {
		p.setField(p.userAgentIndex, userAgent)
	}
	return nil
}

// scanRequest reads the quoted request line. It accepts a truncated one if the
// target is complete.
func (p *parser) scanRequest(s *fieldScanner) error {
	request, complete := s.readQuotedField()
	switch {
	case !complete && *s != "":
		return errFormat
	case !complete && strings.Count(request, " ") < 2:
		return errTruncatedRequest
	case request == "" || strings.HasPrefix(request, "- "):
		return errRequest
	}
	p.fields[fieldRequest] = request
	return nil
}
