package policy

// A Handle is embedded in the public policy type. It has no exported methods, so only
// internal packages can access its Policy, through [Unwrap].
type Handle struct{ policy *Policy }

// NewHandle returns a handle to p.
func NewHandle(p *Policy) Handle { return Handle{p} }

func (h Handle) getPolicy() *Policy { return h.policy }

// Unwrap returns the Policy of a value that embeds a [Handle].
func Unwrap(wrapper interface{ getPolicy() *Policy }) *Policy { return wrapper.getPolicy() }
