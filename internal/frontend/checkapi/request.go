package checkapi

import (
	"cmp"
	"errors"
	"strings"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/netaddr"
)

// A checkRequest is one parsed check. reset keeps the capacity of its slices.
type checkRequest struct {
	request    requestFields
	attributes []policy.AttributeValue
	cost       costField
	dryRun     bool
}

// requestFields is the "request" member of a check. Its headers are an unnormalized list:
// limits read so few headers that a linear search is cheaper than a map of canonical names.
type requestFields struct {
	policy.StaticRequest
	headers httpheader.List
}

func (r *requestFields) Host() string { return cmp.Or(r.Authority, r.headers.Get("Host")) }

func (r *requestFields) AppendHeader(dst []string, name string) []string {
	return r.headers.AppendValues(dst, name)
}

func (c *checkRequest) reset() {
	*c = checkRequest{request: requestFields{headers: c.request.headers[:0]}, attributes: c.attributes[:0]}
}

func (c *checkRequest) buildInput() policy.Input {
	return policy.Input{Request: &c.request, Attributes: c.attributes, Trusted: true, Cost: c.cost.getAmount(), LimitCosts: c.cost.limitCosts}
}

func (c *checkRequest) readJSON(reader jsonReader) error {
	c.reset()
	return reader.readObject("a check", func(name string) (err error) {
		switch name {
		case "request":
			err = reader.readObject(name, func(name string) error { return c.request.readField(reader, name) })
		case "attributes":
			err = reader.readObject(name, func(name string) error {
				if reader.PeekKind() == '{' {
					c.attributes = append(c.attributes, policy.AttributeValue{Name: name, Value: reader.ReadRaw(), IsObject: true})
					return nil
				}
				value, err := reader.readScalar("attributes.", name)
				c.attributes = append(c.attributes, policy.AttributeValue{Name: name, Value: value})
				return err
			})
		case "cost":
			err = c.cost.readJSON(reader)
		case "dry_run":
			c.dryRun, err = reader.readBool(name)
		default:
			err = newUnknownFieldError(name, "request", "attributes", "cost", "dry_run")
		}
		return err
	})
}

func (r *requestFields) readField(reader jsonReader, name string) error {
	switch name {
	case "headers":
		return reader.readObject("request.headers", func(name string) error { return r.readHeader(reader, name) })
	case "body":
		r.Content = []byte(reader.ReadText())
		return nil
	}
	text, err := reader.readScalar("request.", name)
	switch name {
	case "method":
		r.HTTPMethod = text
	case "host":
		r.Authority = text
	case "path":
		if text != "" && !r.SetTarget(text) {
			return errors.New("request.path must start with a slash, or be a URL")
		}
	case "ip":
		var valid bool
		if r.Address, valid = netaddr.Parse(strings.TrimSpace(text)); !valid && text != "" {
			return errors.New("request.ip must be one IP address")
		}
	default:
		return newUnknownFieldError(name, "method", "host", "path", "ip", "headers", "body")
	}
	return err
}

// readHeader reads the value of the header name: a scalar or an array of scalars.
func (r *requestFields) readHeader(reader jsonReader, name string) (err error) {
	readLine := func() {
		var text string
		text, err = reader.readScalar("request.headers.", name)
		r.headers.Add(name, text)
	}
	if !reader.ConsumeToken('[') {
		readLine()
		return err
	}
	for err == nil && reader.NextMember() {
		readLine()
	}
	return err
}
