package policy_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

func formatCostPolicy(cost string) string {
	return "limits: {api: {rate: 100/s, cost: " + cost + "}}"
}

func TestCostOnAdmission(t *testing.T) {
	// Each cost maps a request target to the expected charge or error.
	for cost, cases := range map[string]map[string]string{
		"0":                                      {"/": "0"},
		"query.n":                                {"/": "1", "/?n=0": "1", "/?n=2.1": "3", "/?n=1e12": "1000000000000", "/?n=-1": "400", "/?n=NaN": "400", "/?n=0x1p2": "400", "/?n=1e13": "400"},
		"{from: query.n, per: 4, default: 8}":    {"/": "8", "/?n=0": "1", "/?n=9": "3"},
		"{from: query.n, default: 0}":            {"/": "0"},
		"{from: query.n, default: query.m}":      {"/": "1", "/?m=0": "1", "/?m=7": "7"},
		"{by: method, GET: query.n, default: 5}": {"/": "1", "/?n=0": "1"},
		"{by: query.plan, max: 7, first: 8, from: 9, reserve: 10, default: 1}": {"/?plan=max": "7", "/?plan=first": "8", "/?plan=from": "9", "/?plan=reserve": "10"},
		"{reserve: 0, settle: response.headers.X}":                             {"/": "1"},

		"[query.a, query.b]": {"/": "1", "/?a=2": "2", "/?a=0.5&b=0.5": "1", "/?a=0": "0", "/?a=1&b=x": "400", "/?a=1e12&b=1": "400"},
		"[{from: query.n, per: 3}, {from: query.n, per: 3}, {from: query.n, per: 3}]": {"/?n=1": "1", "/?n=4": "4"},
		"{from: query.n, times: 0.07}":                                     {"/?n=100": "7", "/?n=101": "8", "/?n=0": "0"},
		"{from: query.n, times: 1_000_000}":                                {"/?n=0.001003": "1003", "/?n=5e-324": "1", "/?n=1e12": "400"},
		"{from: query.n, times: 1.00000000000000000000001}":                {"/?n=1": "2"},
		"{from: query.n, times: 1e12, per: 1e12}":                          {"/?n=999999999999": "999999999999"},
		"[10, {from: query.n, times: -1.5}]":                               {"/": "10", "/?n=3": "6", "/?n=1e12": "0"},
		"[{from: query.n, times: 1e12}, {from: query.n, times: -1e12}, 3]": {"/?n=1e12": "3"},
		"{first: [query.a, query.b, 9]}":                                   {"/": "9", "/?a=0&b=2": "0", "/?b=2": "2"},
		"{max: [query.a, query.b], default: 4096, times: 15}":              {"/": "61440", "/?a=2&b=3": "45", "/?a=2": "30"},
		"{from: {from: query.n, default: 8}, per: 4}":                      {"/": "2"},
		"{from: [query.a, 1], per: 2, times: 3}":                           {"/?a=2": "5"},
		"{by: query.m, a: 3, default: 6, per: 2, times: 5}":                {"/": "15", "/?m=a": "8"},
		"{from: [1, {max: [2, 3]}], times: 0.5}":                           {"/": "2"},
		"[1, {by: path, /a: 2, default: 5}]":                               {"/a": "3", "/A": "6"},
		"[9, {by: path, /a: 5, default: 2, times: -1}]":                    {"/a": "4", "/A": "7"},
		"{settle: [response.headers.X, query.n]}":                          {"/?n=x": "400"},
		"{settle: {by: response.headers.X, a: query.n, default: 1}}":       {"/?n=x": "400"},
	} {
		p := parsePolicy(t, formatCostPolicy(cost))
		for target, expected := range cases {
			e, err := evaluateRequest(p, newRequest("GET "+target))
			if err != nil {
				testutil.AssertEqual(t, cost+" for "+target, fmt.Sprint(err.Status), expected)
			} else {
				testutil.AssertEqual(t, cost+" for "+target, fmt.Sprint(e.Matches[0].Cost), expected)
			}
		}
	}
}

func TestCostOnSettlement(t *testing.T) {
	// Each expression maps the response headers A and B to the expected cost, for GET /?n=4.
	for settle, cases := range map[string]map[[2]string]string{
		"7":                  {{}: "7"},
		"response.headers.A": {{}: "absent", {"0"}: "0", {"1.2"}: "2", {"-1"}: "absent", {"x"}: "absent"},
		"[response.headers.A, response.headers.B]":                                                         {{}: "absent", {"", "2"}: "2", {"0.5", "0.5"}: "1", {"1e12", "1e12"}: "1000000000000"},
		"{first: [response.headers.A, query.n]}":                                                           {{}: "4", {"0"}: "0"},
		"[5, query.n, response.headers.A]":                                                                 {{}: "absent", {"1"}: "10"},
		"{max: [5, response.headers.A]}":                                                                   {{}: "absent", {"1"}: "5", {"6"}: "6"},
		"{from: response.headers.A, default: 2, times: 3}":                                                 {{}: "6"},
		"[response.headers.A, {from: response.headers.B, default: 0, times: -0.9}]":                        {{}: "absent", {"10"}: "10", {"10", "10"}: "1", {"1", "10"}: "0"},
		"{by: query.n, 4: {from: response.headers.A, times: 2}, default: 1}":                               {{}: "absent", {"3"}: "6"},
		"{by: response.headers.B, batch: {from: response.headers.A, per: 2}, default: response.headers.A}": {{"8"}: "8", {"8", "batch"}: "4"},
	} {
		e, err := evaluateRequest(parsePolicy(t, formatCostPolicy("{settle: "+settle+"}")), newRequest("GET /?n=4"))
		if err != nil {
			t.Fatal(err)
		}
		for values, expected := range cases {
			actual := "absent"
			if cost, found := e.EvaluateSettledCost(&e.Matches[0], map[string]string{"A": values[0], "B": values[1]}, nil); found {
				actual = fmt.Sprint(cost)
			}
			testutil.AssertEqual(t, fmt.Sprintf("%s for %q", settle, values), actual, expected)
		}
	}
}

func TestSettlementUsesRequestAsAdmitted(t *testing.T) {
	p := parsePolicy(t, formatCostPolicy("{settle: {first: [{by: response.headers.A, a: response.headers.B, default: 1}, {by: headers.Model, large: body.n, default: 1}]}}"))
	request := newRequest("POST /")
	request.Header, request.Content = http.Header{"Model": {"large"}}, []byte(`{"n": 30}`)
	e, _ := evaluateRequest(p, request)
	request.Header, request.Content = nil, nil
	cost, _ := e.EvaluateSettledCost(&e.Matches[0], map[string]string{"A": "a"}, nil)
	testutil.AssertEqual(t, "the cost", cost, 30)
}

func TestCostEvaluationDoesNotAllocate(t *testing.T) {
	p := parsePolicy(t, formatCostPolicy(`{by: path, /a: 1, default: {
		reserve: [{from: headers.N, per: 4, times: 0.25}, {max: [headers.M, headers.N], default: 1}],
		settle: {by: method, GET: [{from: response.headers.A, times: 0.3125}, response.headers.B], default: 1}}}`))
	request, headers := newRequest("GET /b"), map[string]string{"A": "1000"}
	request.Header.Set("N", "100")
	e, input := new(policy.Evaluation), &policy.Input{Request: request}
	var cost int64
	allocationCount := testing.AllocsPerRun(10, func() {
		_ = e.Run(p.Policy, input)
		cost, _ = e.EvaluateSettledCost(&e.Matches[0], headers, nil)
	})
	testutil.AssertEqual(t, "the cost", cost, 313)
	testutil.AssertEqual(t, "allocations", allocationCount, 0)
}

func TestCostDiagnostics(t *testing.T) {
	for cost, expected := range map[string]string{
		"[]":                                            "the list is empty",
		"{max: []}":                                     "the list is empty",
		"[{max: [], per: 2}, {max: [], per: 2}]":        "the list is empty",
		"{times: 2}":                                    "any other cost from, first, max",
		"{from: 1, max: [2]}":                           "from and max cannot be in one map",
		"{from: 1, time: 2}":                            `did you mean "times"`,
		"{from: 1, per: 0}":                             "is not a whole number from 1",
		"{from: 1, times: 1/3}":                         "is not a decimal number",
		"{from: 1, times: 1e13}":                        "is not a decimal number",
		"{from: 1, times: 1e-99999999}":                 "is not a decimal number",
		`{from: 1, times: "1,5"}`:                       "can be read in two ways",
		"{from: 1e12, times: 1e12}":                     "the cost is over 10^12",
		"response.body.n":                               "is not known before the response",
		"{reserve: response.body.n, settle: 1}":         "is not known before the response",
		"{by: response.body.n, default: 1}":             "is not known before the response",
		"{settle: response.status}":                     "is not in the response",
		"{settle: {by: method, GET: 1}}":                "the table has no default",
		"[{settle: 1}]":                                 "reserve and settle must be the whole cost",
		"{from: {settle: 1}}":                           "reserve and settle must be the whole cost",
		"{settle: {settle: 1}}":                         "reserve and settle must be the whole cost",
		"{by: method, default: {settle: 1}, per: 2}":    "reserve and settle must be the whole cost",
		"{by: query.op, plus: 1, times: 5, default: 1}": "cannot have a case with that name",
		"{reserve: {by: query.op, per: query.n, default: 1}, settle: 1}": "cannot have a case with that name",

		"{by: query.op, default: 1, times: 5}":          "applies to every case",
		"[100, 1]":                                      "a cost of 101 is never admitted",
		"[9, {from: query.n, times: -1}]":               "can lower its own cost",
		"{from: query.n, per: 2, times: 3, default: 4}": "per does not divide default",
	} {
		file, err := compiler.Parse("weir.yaml", []byte(formatCostPolicy(cost)))
		if err == nil {
			err = file.Warnings
		}
		if !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: actual %q, expected %q", cost, err, expected)
		}
	}
}

func TestDescribeCost(t *testing.T) {
	for cost, expected := range map[string]string{
		"{by: method, GET: 1, default: query.n}": "For method GET: a request costs 1. For any other method: a request costs query.n (at least 1).",
		"{reserve: {max: [query.a, query.b], default: 9, times: 0.5}, settle: [2, {from: response.body.n, per: 4}]}": "A request reserves " +
			"((the largest of query.a and query.b) or else 9) times 0.5, and is settled by 2 plus response.body.n divided by 4.",
		"[1, {by: headers.X-Key, secret: 2, default: 3}]":                       "A request costs 1 plus (2 for headers.X-Key (hidden); 3 for any other headers.X-Key).",
		"[" + strings.Repeat("query.a, query.b, query.c, query.d, ", 20) + "1]": "A request costs a formula of query.a, query.b and 2 other fields.",
	} {
		testutil.AssertEqual(t, cost, strings.Join(parsePolicy(t, formatCostPolicy(cost)).Limits[0].Describe()[3:], " "), expected)
	}
}
