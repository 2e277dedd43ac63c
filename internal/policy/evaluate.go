package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/record"
	"github.com/weir/weir/internal/policy/urlpath"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
)

// Input is a request and the context that its front end provides.
type Input struct {
	Request Request
	// Attributes sets the values of entries of "attributes", replacing their "from"
	// sources. If a name is repeated, the last value is used.
	Attributes []AttributeValue
	// Trusted treats the request as if it came from a trusted proxy.
	Trusted bool
	// Cost, if not nil, replaces the cost of every rate limit, except those whose cost
	// is a constant in the file.
	Cost *int64
	// LimitCosts replaces the cost of the limits that it names, even a constant. It must
	// be nil if Cost is not.
	LimitCosts map[string]int64
	// Claims is the JSON claim set of a token that is already verified.
	Claims string
	// Overrides must have been compiled for the policy being evaluated. It may be nil.
	Overrides *OverrideSet
	// Verifier verifies the request's token if Claims is empty.
	Verifier interface{ Claims(token string) string }
	// RecordCaches must have been created for the policy's Services.
	RecordCaches *record.CacheSet
	// FrontEnd lists the unsupported capabilities. Matching a limit that needs one is an error.
	FrontEnd FrontEnd
	// DefersLargeBody skips reading a body of unknown length or over [body.LargeSize].
	DefersLargeBody bool
	// ServesUsage is set if the front end answers at [Policy.UsagePath].
	ServesUsage bool
	// Offline calls no service, so a record is absent unless Attributes supplies it.
	Offline bool
	// PrefetchesRecords returns [ErrLookupUnavailable] instead of waiting for a service.
	PrefetchesRecords bool
}

// A Match is a limit that applies to a request.
type Match struct {
	Limit *Limit
	Mode  Mode
	// Key is the digest that the request is counted under.
	Key   string
	Rates []*Quota
	// Concurrent is nil unless in-flight requests are limited.
	Concurrent *Quota
	Cost       int64
	// Settle is nil unless Cost is a reservation; it then yields the final cost.
	Settle *CostExpression
	// Overridden is set if an override replaced the key's quotas.
	Overridden bool
}

// A RequestError reports a request that cannot be evaluated. Message is sent to the
// client, and contains no value from the request.
type RequestError struct {
	Status  int
	Message string
}

func (e *RequestError) Error() string { return e.Message }

// A valueError reports an invalid attribute value.
type valueError struct {
	attributeName string
	cause         error
}

func (e *valueError) Error() string { return fmt.Sprint(e.attributeName, " ", e.cause) }
func (e *valueError) Unwrap() error { return e.cause }

func wrapValueError(a *Attribute, err error) error {
	_, isValueError := errors.AsType[*valueError](err)
	if _, isRequestError := errors.AsType[*RequestError](err); isValueError || isRequestError {
		return err
	}
	return &valueError{a.name, err}
}

// An Evaluation is the result of applying a policy to one request. A reused
// Evaluation does not allocate; its strings are valid until the next Run or Reset.
type Evaluation struct {
	// Client is the client's address, or the zero Addr if it is not known.
	Client netip.Addr
	// PeerTrusted reports whether the peer's X-Forwarded headers are trusted.
	PeerTrusted bool
	// Route is nil if no route matches.
	Route *Route
	// Matches are in charging order.
	Matches []Match
	// UnsupportedReason describes the first limit that was skipped because of
	// [FrontEnd.FailsOpen], or is empty.
	UnsupportedReason string
	// IsBodyDeferred is set if Matches omits the limits that need a deferred body.
	IsBodyDeferred bool
	// IsUsageRequest is set for a GET of [Policy.UsagePath]. Matches then omits the metered limits.
	IsUsageRequest bool
	// RequestHeaders replace the client's copies in the upstream's request. A field whose
	// value is empty is only removed.
	RequestHeaders httpheader.List

	policy       *Policy
	input        Input
	currentLimit *Limit
	isPreflight  bool
	// lacksClientHeader is set if a trusted proxy did not send the client's address.
	lacksClientHeader bool
	failedServices    serviceSet

	path        urlpath.Path
	pathMatches []urlpath.Match

	cache            []cacheEntry // indexed by attribute ID, then by attributeCount + key ID
	usedCacheIndexes []int        // entries of cache that Reset must clear

	claims     string
	claimsRead bool
	body       requestBody

	// Scratch buffers, reused across requests.
	textBuffer, digestInput []byte
	headerLines             []string
	candidates              []*Limit
}

type cacheEntry struct {
	text   string
	err    error
	cached bool
	// supplied is set if text came from Input.Attributes; it is then valid for every limit.
	supplied bool
}

type requestBody struct {
	loaded bool
	fields []body.Value
	size   int64
	err    error
	// reservation accounts for the memory of fields.
	reservation memorybudget.Reservation
}

// Run finds the client, the route and the limits that apply.
func (e *Evaluation) Run(p *Policy, input *Input) *RequestError {
	e.Reset()
	e.policy, e.input = p, *input
	if n := p.attributeCount + p.keyCount; len(e.cache) < n {
		e.cache = make([]cacheEntry, n)
	}
	e.findClient()
	e.isPreflight = e.detectPreflight()
	e.IsUsageRequest = p.UsagePath != "" && e.detectUsageRequest()
	err := e.evaluateRequest()
	if err == nil {
		return nil
	}
	e.Matches, e.RequestHeaders = e.Matches[:0], e.RequestHeaders[:0]
	return toRequestError(err)
}

func toRequestError(err error) *RequestError {
	if requestErr, ok := errors.AsType[*RequestError](err); ok {
		return requestErr
	}
	return &RequestError{http.StatusBadRequest, err.Error()}
}

func (e *Evaluation) evaluateRequest() error {
	if err := e.applySuppliedAttributes(); err != nil {
		return err
	}
	if e.input.LimitCosts != nil {
		if err := e.validateLimitCosts(); err != nil {
			return err
		}
	}
	if path := e.input.Request.Path(); path != "" && (e.policy.patterns.Len() > 0 || e.policy.readsPath) {
		if err := e.path.Parse(path); err != nil {
			return err
		}
		e.pathMatches = e.policy.patterns.Match(e.pathMatches, &e.path)
		if err := e.findRoute(); err != nil {
			return err
		}
	}
	for _, l := range e.findCandidates() {
		m := Match{Limit: l, Mode: e.input.Overrides.Mode(l)}
		if e.currentLimit = l; m.Mode == Off || e.IsUsageRequest && l.IsMetered() {
			continue
		}
		var when Condition
		if !l.matchedByIndex {
			when = l.when
		}
		switch applies, err := e.matchLimit(&m, when); {
		case e.IsBodyDeferred && (l.dependencies.evaluationCost == evaluationCostBody || errors.Is(err, errBodyDeferred)):
		case err != nil && m.Mode != Shadow:
			return err
		case err == nil && applies:
			e.Matches = append(e.Matches, m)
		}
	}
	if e.failedServices != 0 {
		if err := e.checkFailedLookups(); err != nil {
			return err
		}
	}
	if e.policy.HasRequestHeaders() {
		return e.evaluateRequestHeaders()
	}
	return nil
}

func (e *Evaluation) evaluateConditions(l *Limit, when Condition) (bool, error) {
	if l.unless != nil && when != nil && l.dependencies.services != 0 && e.isExemptWithoutService(l) {
		return false, nil
	}
	matched, whenErr := e.evaluateCondition(when, false)
	if when != nil && !matched && whenErr == nil {
		return false, nil
	}
	exempt, unlessErr := e.evaluateCondition(l.unless, true)
	if exempt {
		return false, nil
	}
	err := cmp.Or(whenErr, unlessErr)
	return err == nil, err
}

// matchLimit fills in m, and reports whether m.Limit applies and has a quota or a meter to charge.
// when is the limit's condition, or nil if the index has already matched it.
func (e *Evaluation) matchLimit(m *Match, when Condition) (bool, error) {
	if applies, err := e.evaluateApplicability(m.Limit, when); !applies {
		return false, err
	}
	return e.resolveMatch(m)
}

// resolveMatch is matchLimit for a limit whose conditions are met.
func (e *Evaluation) resolveMatch(m *Match) (hasCharge bool, err error) {
	l := m.Limit
	var capacity int64
	if l.capacity != nil {
		if capacity, err = l.capacity.resolveTier(e); err != nil {
			return false, err
		}
	}
	if l.rates != nil {
		if m.Rates, err = l.resolveRates(e, capacity); err != nil {
			return false, err
		}
	}
	if l.concurrency != nil {
		if m.Concurrent, err = l.resolveConcurrency(e); err != nil {
			return false, err
		}
	}
	if err = e.applyOverride(m, capacity); err != nil {
		return false, err
	}
	if l.anchor != nil {
		if m.Rates, err = e.applyAnchor(l, m.Rates); err != nil {
			return false, err
		}
	}
	if len(m.Rates) > 0 || l.IsMetered() {
		if m.Cost, m.Settle, err = l.resolveCost(e); err != nil {
			return false, err
		}
	} else if m.Concurrent == nil {
		return false, nil
	}
	m.Key, err = e.computeKeyDigest(l.key)
	return true, err
}

// Reset clears the input and the results, and keeps the buffers for reuse.
func (e *Evaluation) Reset() {
	const maxIdleBufferBytes = 4 << 10
	for _, i := range e.usedCacheIndexes {
		e.cache[i] = cacheEntry{}
	}
	if cap(e.digestInput) > maxIdleBufferBytes {
		e.digestInput = nil
	}
	e.usedCacheIndexes, e.textBuffer, e.pathMatches, e.Matches = e.usedCacheIndexes[:0], e.textBuffer[:0], e.pathMatches[:0], e.Matches[:0]
	e.input, e.currentLimit, e.Route, e.UnsupportedReason = Input{}, nil, nil, ""
	if e.body.loaded {
		e.body.reservation.Release()
		e.body = requestBody{}
	}
	e.claims, e.claimsRead, e.IsBodyDeferred = "", false, false
	e.RequestHeaders, e.failedServices = e.RequestHeaders[:0], 0
}

// readAttribute returns the value of a, and caches it unless it varies by limit.
func (e *Evaluation) readAttribute(a *Attribute) (string, error) {
	if entry := &e.cache[a.id]; entry.supplied || entry.cached && !a.variesByLimit {
		return entry.text, entry.err
	}
	text, err := a.readValue(e)
	if err != nil {
		text, err = "", wrapValueError(a, err)
	}
	e.cacheValue(a.id, text, err)
	return text, err
}

func (e *Evaluation) cacheValue(i int, text string, err error) {
	e.cache[i], e.usedCacheIndexes = cacheEntry{text: text, err: err, cached: true}, append(e.usedCacheIndexes, i)
}

// getBufferedText returns e.textBuffer[start:] without copying. Later appends do not
// modify the result.
func (e *Evaluation) getBufferedText(start int) string {
	return zerocopy.String(e.textBuffer[start:])
}

// Request returns the request of the last Run.
func (e *Evaluation) Request() Request { return e.input.Request }
