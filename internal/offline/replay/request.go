package replay

import (
	"net/netip"
	"strings"
	"unsafe"

	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// A requestAdapter implements the request interface of the engine for a log entry.
// It is reused for successive entries.
type requestAdapter struct {
	entry *accesslog.Entry
	// The indexes in entry.ExtraValues of each kind of field.
	headers, claims, attributes []extraField

	attributeValues []policy.AttributeValue
	claimsJSON      []byte
}

type extraField struct {
	name  string
	index int
}

func newRequestAdapter(p *policy.Policy, extraFields []string) *requestAdapter {
	r := new(requestAdapter)
	for i, field := range extraFields {
		switch family, name, _ := strings.Cut(field, "."); family {
		case "headers":
			r.headers = append(r.headers, extraField{name, i})
		case "jwt":
			r.claims = append(r.claims, extraField{name, i})
		default:
			if p.HasAttribute(field) { // the field may belong only to the other policy of a comparison
				r.attributes = append(r.attributes, extraField{field, i})
			}
		}
	}
	return r
}

// buildInput binds r to e and returns an input that is valid until the next call. The
// input is trusted, because its values come from the server that wrote the log.
func (r *requestAdapter) buildInput(e *accesslog.Entry) policy.Input {
	r.entry, r.attributeValues = e, r.attributeValues[:0]
	for _, a := range r.attributes {
		r.attributeValues = append(r.attributeValues, policy.AttributeValue{Name: a.name, Value: e.ExtraValues[a.index]})
	}
	// A non-empty Claims, even "{}", also prevents the engine from fetching a key set.
	r.claimsJSON = append(r.claimsJSON[:0], '{')
	for i, claim := range r.claims {
		if i > 0 {
			r.claimsJSON = append(r.claimsJSON, ',')
		}
		r.claimsJSON = render.AppendJSON(append(render.AppendJSON(r.claimsJSON, claim.name), ':'), e.ExtraValues[claim.index])
	}
	r.claimsJSON = append(r.claimsJSON, '}')
	return policy.Input{Request: r, Attributes: r.attributeValues, Trusted: true, Offline: true, Claims: unsafe.String(&r.claimsJSON[0], len(r.claimsJSON))}
}

func (r *requestAdapter) Method() string           { return r.entry.Method }
func (r *requestAdapter) Host() string             { return r.entry.Host }
func (r *requestAdapter) Path() string             { return r.entry.Path }
func (r *requestAdapter) Query() string            { return r.entry.Query }
func (r *requestAdapter) Peer() netip.Addr         { return r.entry.Address }
func (*requestAdapter) ContentLength() int64       { return 0 }
func (*requestAdapter) Body(int64) ([]byte, error) { return nil, nil }

func (r *requestAdapter) AppendHeader(dst []string, name string) []string {
	value := ""
	if name == "X-Forwarded-For" {
		value = r.entry.ForwardedFor
	}
	for _, h := range r.headers {
		if h.name == name {
			value = r.entry.ExtraValues[h.index]
		}
	}
	if value == "" {
		return dst
	}
	return append(dst, value)
}
