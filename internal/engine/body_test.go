package engine_test

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy"
)

// An uploadRequest counts the reads of its body, and implements memorybudget.Holder.
type uploadRequest struct {
	*policy.StaticRequest
	length    int64
	readCount int
	account   *memorybudget.Account
}

func newUploadRequest(length int64) *uploadRequest {
	r := &uploadRequest{StaticRequest: newGetRequest("/"), length: length}
	r.Content = []byte(`{"user":"alice"}`)
	return r
}

func (r *uploadRequest) ContentLength() int64                 { return r.length }
func (r *uploadRequest) MemoryAccount() *memorybudget.Account { return r.account }
func (*uploadRequest) IsIdle() bool                           { return false }
func (*uploadRequest) IsRefused() bool                        { return false }
func (*uploadRequest) Evict()                                 {}

func (r *uploadRequest) Body(maxBytes int64) ([]byte, error) {
	r.readCount++
	return r.StaticRequest.Body(maxBytes)
}

func TestLargeBodyOfARefusedClientIsNotRead(t *testing.T) {
	for _, ban := range []string{"", ", on_exceeded: {ban: 2h}"} {
		for _, length := range []int64{-1, 1 << 20} {
			synctest.Test(t, func(t *testing.T) {
				text := "limits:\n  user: {key: body.user, rate: 9/h}\n  address: {key: ip, rate: 2/h" + ban + "}"
				e, reference := newEngine(t, text), newEngine(t, text)
				for i, expectedReadCount := range []int{1, 1, 0, 0} {
					large, small := newUploadRequest(length), newUploadRequest(16)
					actual, expected := decideRequest(e, large), decideRequest(reference, small)
					if actual != expected || large.readCount != expectedReadCount || small.readCount != 1 {
						t.Errorf("length %d%s, request %d: %s after %d reads, expected %s after %d", length, ban, i, actual, large.readCount, expected, expectedReadCount)
					}
				}
				actual, expected := e.Stats(), reference.Stats()
				if actual.Requests != expected.Requests || actual.Requests[engine.Refused] != 2 || actual.Limits[0] != expected.Limits[0] || actual.Limits[1] != expected.Limits[1] {
					t.Errorf("length %d%s: stats are %+v, expected %+v", length, ban, actual, expected)
				}
			})
		}
	}
}

func TestLargeBodyIsReadIfALimitDependsOnIt(t *testing.T) {
	for limit, expectedPrefix := range map[string]string{
		"{unless: {body.user: alice}, rate: 0}": "allowed",
		"{when: {body.user: bob}, rate: 0}":     "allowed",
		"{when: {body.user: alice}, rate: 0}":   "429",
		"{rate: 0, mode: shadow}":               "allowed",
	} {
		e, r := newEngine(t, "limits:\n  user: {key: body.user, rate: 9/h}\n  other: "+limit), newUploadRequest(-1)
		if actual := decideRequest(e, r); !strings.HasPrefix(actual, expectedPrefix) || r.readCount != 1 {
			t.Errorf("%s: %s after %d reads, expected %s after 1", limit, actual, r.readCount, expectedPrefix)
		}
	}
}

func TestTapWithoutMemoryKeepsTheReservation(t *testing.T) {
	var response bytes.Buffer
	compressor := gzip.NewWriter(&response)
	_, _ = io.WriteString(compressor, `{"tokens":10}`)
	_ = compressor.Close()
	for limit, expectedRemaining := range map[int64]int64{1 << 20: 989, 32 << 10: 900, 1 << 10: 900} {
		synctest.Test(t, func(t *testing.T) {
			e := newEngine(t, "limits:\n  tokens: {key: body.user, rate: 1000/h, cost: {reserve: 100, settle: [response.body.tokens, response.headers.X-Cost]}}")
			budget, r := memorybudget.New(limit), newUploadRequest(16)
			r.account = budget.OpenAccount(netip.Addr{}, r)
			admission := e.Decide(t.Context(), r)
			_, _ = admission.ObserveResponse(http.StatusOK, http.Header{"Content-Encoding": {"gzip"}, "X-Cost": {"1"}}).Write(response.Bytes())
			admission.Settle()
			actual := admission.Results[0].Remaining
			admission.Finish()
			if actual != expectedRemaining || budget.Stats().Reserved != 0 {
				t.Errorf("budget of %d: Remaining is %d with budget stats %+v, expected %d", limit, actual, budget.Stats(), expectedRemaining)
			}
		})
	}
}
