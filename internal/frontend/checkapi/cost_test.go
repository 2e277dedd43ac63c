package checkapi

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

const costPolicy = `
limits:
  input: {key: global, rate: 1000/day, cost: {reserve: 100, settle: response.body.in}}
  output: {key: global, rate: 1000/month, cost: {reserve: 200, settle: response.body.out}}
  calls: {key: global, rate: 50/day, algorithm: sliding_window_log}
  fee: {key: global, rate: 50/day, algorithm: sliding_window_counter, cost: 2}
`

func TestCheckWithCostPerLimit(t *testing.T) {
	n := startNode(t, costPolicy, new(fakeClock).newStore())
	n.assertFields("/v1/check", `{"cost":{"input":7,"calls":0}}`, "limits.*.used", "[7,200,0,2]")
	n.assertFields("/v1/check", `{"cost":{"fee":5,"output":1}}`, "limits.*.used", "[107,201,1,7]")
	n.assertFields("/v1/check", `{"cost":3}`, "limits.*.used", "[110,204,4,9]")
	n.assertFields("/v1/check", `{"cost":{"output":797}}`, "refused_by", "output", "limits.*.used", "[110,204,4,9]")
	n.assertFields("/v1/check", `[{"cost":{"calls":10}},{"cost":{}}]`, "*.limits.2.used", "[14,15]")

	var members []string
	for i := range store.MaxChecks + 1 {
		members = append(members, fmt.Sprintf(`"%d":1`, i))
	}
	for cost, expected := range map[string]string{
		`{"inptu":1}`:                          `cost: there is no limit "inptu"; did you mean "input"?`,
		`{"input":-1}`:                         `cost names the limit "input", and its value must be an integer from 0 to 1000000000000`,
		`{"input":{"a":1}}`:                    `cost names the limit "input", and its value must be an integer from 0 to 1000000000000`,
		"{" + strings.Join(members, ",") + "}": "cost names more than 1000 limits",
	} {
		n.assertFields("/v1/check", `{"cost":`+cost+`}`, "reason", expected)
		n.assertFields("/v1/check", `[{},{"cost":`+cost+`}]`, "reason", "check 2: "+expected)
	}
	n.assertFields("/v1/check", `{"dry_run":true}`, "limits.*.used", "[310,604,15,13]")
}

func TestSettleWithCostPerLimit(t *testing.T) {
	sharedStore := new(fakeClock).newStore()
	a, b := startNode(t, costPolicy, sharedStore), startNode(t, costPolicy, sharedStore)
	reservation := a.createReservation("/")
	misspelled := b.assertFields("/v1/settle", buildSettleBody(reservation, `,"cost":{"inptu":1}`), "reason", `cost: there is no limit "inptu"; did you mean "input"?`)
	testutil.AssertEqual(t, "the status", misspelled.status, 400)
	b.assertFields("/v1/settle", buildSettleBody(reservation, `,"cost":{"input":30,"output":0,"calls":9}`), "settled", "true")
	a.assertFields("/v1/check", `{"dry_run":true}`, "limits.*.used", "[30,0,1,2]")

	// A limit that is not named keeps its reservation, and "used" shows an overdraft.
	b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/"), `,"cost":{"output":1500}`), "settled", "true")
	a.assertFields("/v1/check", `{"dry_run":true}`, "limits.*.used", "[130,1500,2,4]", "limits.1.remaining", "0")
}

func TestSettleAcceptsLimitRemovedSinceCheck(t *testing.T) {
	sharedStore := new(fakeClock).newStore()
	a, b := startNode(t, costPolicy, sharedStore), startNode(t, strings.Replace(costPolicy, "output:", "renamed:", 1), sharedStore)
	b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/"), `,"cost":{"input":30,"output":40}`), "settled", "true")
	a.assertFields("/v1/check", `{"dry_run":true}`, "limits.0.used", "30")
}
