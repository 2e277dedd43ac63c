package compiler

import (
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/netaddr"
)

// A Test is one entry of "tests". Its steps share counters, which are initially empty.
type Test struct {
	Name  string
	Steps []Step
}

// A Step is a request that is sent Repeat times, and the expected results.
type Step struct {
	Line int
	// After is the duration by which the clock advances before the step.
	After time.Duration
	// Repeat is 0 for a step that only advances the clock.
	Repeat     int
	Request    policy.StaticRequest
	Attributes []policy.AttributeValue
	Claims     string
	// Response is the upstream's response. If it is nil, reservations are not settled.
	Response *Response
	// InFlight keeps the requests in flight until the test ends.
	InFlight bool
	Expect   Expect

	hasExpectation bool
}

// Response is a simulated upstream response.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// Expect has the assertions of a step. A negative number or an empty string is not checked.
type Expect struct {
	AllowedCount, RefusedCount int
	// RefusedBy is the limit that must cause every refusal, of which there must be at least one.
	RefusedBy string
	// Status, RetryAfter and Header are compared with the last response.
	Status     int
	RetryAfter time.Duration
	Header     http.Header
	// RequestHeader is compared with the last request, as the upstream receives it.
	RequestHeader http.Header
}

const maxRepeatCount = 1_000_000

var stepFields = []string{"request", "ip", "headers", "body", "attributes", "jwt", "repeat", "after", "response", "in_flight", "expect"}

func (c *compiler) compileTests(n yamlfile.Node) {
	for _, item := range n.Items() {
		fields := item.Fields(slices.Concat(stepFields, []string{"name", "steps"})...)
		test := Test{Name: fields["name"].NonEmptyString()}
		for _, stepNode := range fields["steps"].NonEmptyItems() {
			test.Steps = append(test.Steps, c.compileStep(stepNode, stepNode.Fields(stepFields...)))
		}
		if !fields["steps"].Present() {
			test.Steps = []Step{c.compileStep(item, fields)}
		} else {
			for _, field := range stepFields {
				fields[field].Errorf("%s belongs in a step; move it into one of the steps", field)
			}
		}
		if !slices.ContainsFunc(test.Steps, func(step Step) bool { return step.hasExpectation }) {
			item.Errorf("the test checks nothing; add one such as \"expect: {allowed: 1}\"")
		}
		c.result.Tests = append(c.result.Tests, test)
	}
}

func (c *compiler) compileStep(n yamlfile.Node, fields yamlfile.Fields) Step {
	step := Step{Line: n.Line(), After: config.ReadDuration(fields["after"], 0, 2*config.Year, 0), InFlight: fields["in_flight"].Bool(false)}
	if len(fields) == 1 && fields["after"].Present() {
		return step
	}
	step.Repeat = int(fields["repeat"].Int(1, maxRepeatCount, 1))
	step.Request = policy.StaticRequest{Address: netip.MustParseAddr("192.0.2.1"), Header: readTestHeaders(fields["headers"])}
	if line := config.RequireField(n, fields, "request", "GET /items"); !step.Request.SetLine(line.NonEmptyString()) {
		line.ReportInvalid("is not a request; write a method and a path, such as GET /items")
	}
	if fields["ip"].Present() {
		var ok bool
		if step.Request.Address, ok = netaddr.Parse(fields["ip"].NonEmptyString()); !ok {
			fields["ip"].ReportInvalid("is not an address such as 203.0.113.7")
		}
	}
	step.Request.Content = readTestBody(fields["body"], step.Request.Header)

	for _, entry := range fields["attributes"].Entries() {
		step.Attributes = append(step.Attributes, c.compileTestAttribute(entry)...)
	}
	if len(fields["jwt"].Entries()) > 0 {
		step.Claims = string(fields["jwt"].JSON())
	}
	if fields["response"].Present() {
		responseFields := fields["response"].Fields("status", "headers", "body")
		step.Response = &Response{Status: int(responseFields["status"].Int(100, 599, http.StatusOK)), Header: readTestHeaders(responseFields["headers"])}
		step.Response.Body = readTestBody(responseFields["body"], step.Response.Header)
	}
	step.Expect, step.hasExpectation = c.compileExpect(fields["expect"], step.Repeat)
	return step
}

func (c *compiler) compileExpect(n yamlfile.Node, repeatCount int) (Expect, bool) {
	fields := n.Fields("allowed", "refused", "refused_by", "status", "retry_after", "headers", "request_headers")
	readCount := func(n yamlfile.Node) int {
		switch strings.ToLower(n.NonEmptyString()) {
		case "true":
			return repeatCount
		case "false":
			return 0
		}
		return int(n.Int(0, maxRepeatCount, -1))
	}
	expect := Expect{
		AllowedCount: readCount(fields["allowed"]), RefusedCount: readCount(fields["refused"]), RefusedBy: fields["refused_by"].NonEmptyString(),
		Status: int(fields["status"].Int(100, 599, -1)),
		Header: readTestHeaders(fields["headers"]), RequestHeader: readTestHeaders(fields["request_headers"]),
	}
	if seconds, err := strconv.ParseUint(fields["retry_after"].NonEmptyString(), 10, 32); err == nil {
		expect.RetryAfter = time.Duration(seconds) * time.Second
	} else {
		expect.RetryAfter = config.ReadDuration(fields["retry_after"], 0, 2*config.Year, -1)
	}
	if expect.RefusedBy != "" && !c.limitNodes[expect.RefusedBy].Present() {
		fields["refused_by"].ReportInvalid("is not a limit; %s", suggest.FormatHint(expect.RefusedBy, slices.Sorted(maps.Keys(c.limitNodes))))
	}
	return expect, len(fields) > 0
}

func readTestHeaders(n yamlfile.Node) http.Header {
	header := make(http.Header)
	for _, entry := range n.Entries() {
		for _, line := range entry.Value.Items() {
			header.Add(entry.Name, line.Text())
		}
	}
	return header
}

// readTestBody returns a scalar verbatim. It encodes a map or list as JSON, and then sets
// a default Content-Type in header.
func readTestBody(n yamlfile.Node, header http.Header) []byte {
	if !n.IsMap() && !n.IsList() {
		return []byte(n.Text())
	}
	if header.Get("Content-Type") == "" {
		header.Set("Content-Type", "application/json")
	}
	return n.JSON()
}
