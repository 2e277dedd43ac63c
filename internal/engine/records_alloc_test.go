//go:build !race

package engine_test

import (
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
)

// The race detector makes sync.Pool drop items, so this file is excluded from race builds.
func TestCachedRecordAndRequestHeadersDoNotAllocate(t *testing.T) {
	e := newEngine(t, accountservice.Start(t, testRecords).FormatAttributes("")+`
request_headers: {X-Account: "{{account.id}}", X-Both: "{{account.id}}/{{account.plan}}", Authorization: Bearer key}
limits:
  api: {when: {has: account}, unless: {path: /health}, key: account.id, rate: {by: account.plan, pro: 1000000/h, default: 1/h}}
  budget: {key: account.id, rate: {from: account.budget, default: 1/month}}
`)
	r := newKeyedRequest("/", "key-1")
	testutil.AssertEqual(t, "allocations", testing.AllocsPerRun(200, func() {
		admission := e.Decide(t.Context(), r)
		testutil.AssertEqual(t, "X-Both", admission.RequestHeaders()[1].Value, "acme/pro")
		admission.Finish()
	}), 0)
}
