package checkapi

import (
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
)

// checkBuffers holds the reusable memory of one /v1/check request.
type checkBuffers struct {
	checkRequest
	batch    batchRequest
	response []byte
}

var checkBuffersPool = sync.Pool{New: func() any { return new(checkBuffers) }}

// release returns b to the pool, unless a large request body may have grown its slices.
func (b *checkBuffers) release(bodySize int) {
	const maxPooledBodySize = 16 << 10
	if bodySize <= maxPooledBodySize {
		b.reset()
		b.response = b.response[:0]
		checkBuffersPool.Put(b)
	}
}

func (s *Server) handleCheck(c *fasthttp.RequestCtx) {
	buffers := checkBuffersPool.Get().(*checkBuffers)
	defer buffers.release(len(c.PostBody()))
	var isBatch bool
	err := parseJSON(c.PostBody(), func(reader jsonReader) error {
		if isBatch = reader.ConsumeToken('['); isBatch {
			buffers.batch.readJSON(reader)
			return nil
		}
		return buffers.readJSON(reader)
	})
	if err != nil {
		writeError(c, http.StatusBadRequest, err.Error())
		return
	}
	if isBatch {
		s.handleBatch(c, buffers)
		return
	}
	decideInput := s.opts.Engine.DecideInput
	if buffers.dryRun {
		decideInput = s.opts.Engine.DryRun
	}
	admission := decideInput(engine.WithoutCancelIfActive(s.decisionCtx), buffers.buildInput())
	defer admission.Finish()
	admission.WaitInQueue(s.decisionCtx)
	if !buffers.appendDecision(admission) {
		writeError(c, admission.Status, admission.Reason)
	} else {
		writeJSON(c, http.StatusOK, buffers.response)
	}
}

// appendDecision appends admission as JSON to b.response. It returns false if no
// decision was made; admission.Status and admission.Reason then describe the error.
func (b *checkBuffers) appendDecision(admission *engine.Admission) bool {
	reservation, hasSlots := admission.Detach()
	if admission.Status != 0 && admission.Outcome() != engine.Refused {
		return false
	}

	status, body, headers := buildClientResponse(admission)
	dst := strconv.AppendBool(append(b.response, `{"allowed":`...), admission.Status == 0)
	if admission.Status == 0 || admission.RetryAfter > 0 {
		dst = appendSeconds(append(dst, `,"retry_after_sec":`...), admission.RetryAfter)
	}
	if admission.Status != 0 {
		dst = appendRefusal(dst, admission, status, body)
	}
	if admission.Delay() > 0 {
		dst = appendSeconds(append(dst, `,"delay_sec":`...), admission.Delay())
	}
	if reservation != "" {
		dst = render.AppendJSON(append(dst, `,"reservation":`...), reservation)
	}
	if hasSlots {
		dst = appendSeconds(append(dst, `,"renew_within_sec":`...), engine.RenewInterval)
	}
	if requestHeaders := admission.RequestHeaders(); len(requestHeaders) > 0 {
		dst = appendHeaders(append(dst, `,"request_headers":`...), requestHeaders)
	}
	dst = appendHeaders(append(dst, `,"headers":`...), headers)
	dst = append(dst, `,"limits":[`...)
	for i := range admission.Results {
		dst = appendResult(appendSeparator(dst, i), &admission.Results[i])
	}
	dst = append(dst, "]}"...)
	b.response = dst
	return true
}

func appendHeaders(dst []byte, headers httpheader.List) []byte {
	dst = append(dst, '{')
	for i, header := range headers {
		dst = render.AppendJSON(append(render.AppendJSON(appendSeparator(dst, i), header.Name), ':'), header.Value)
	}
	return append(dst, '}')
}

func appendRefusal(dst []byte, admission *engine.Admission, status int, body []byte) []byte {
	dst = render.AppendJSON(append(dst, `,"refused_by":`...), admission.RefusedBy)
	if admission.Reason != "" {
		dst = render.AppendJSON(append(dst, `,"reason":`...), admission.Reason)
	}
	dst = strconv.AppendInt(append(dst, `,"status":`...), int64(status), 10)
	return render.AppendJSON(append(dst, `,"body":`...), zerocopy.String(body))
}

func appendResult(dst []byte, result *engine.Result) []byte {
	dst = render.AppendJSON(append(dst, `{"name":`...), result.Match.Limit.Name)
	if result.Quota.Label != result.Match.Limit.Name {
		dst = render.AppendJSON(append(dst, `,"quota":`...), result.Quota.Label)
	}
	dst = strconv.AppendBool(append(dst, `,"allowed":`...), result.Allowed)
	dst = strconv.AppendInt(append(dst, `,"limit":`...), result.Capacity, 10)
	dst = strconv.AppendInt(append(dst, `,"used":`...), result.Used(), 10)
	dst = strconv.AppendInt(append(dst, `,"remaining":`...), result.Remaining, 10)
	dst = appendSeconds(append(dst, `,"reset_after_sec":`...), result.ResetAfter)
	if result.Match.Mode == policy.Shadow {
		dst = append(dst, `,"shadow":true`...)
	}
	if result.Banned {
		dst = append(dst, `,"banned":true`...)
	}
	if result.Degraded {
		dst = append(dst, `,"degraded":true`...)
	}
	return append(dst, '}')
}

// appendSeparator appends a comma unless index is 0.
func appendSeparator(dst []byte, index int) []byte {
	if index > 0 {
		return append(dst, ',')
	}
	return dst
}

// appendSeconds appends d in seconds, rounded up to a millisecond so that a client
// never retries too early.
func appendSeconds(dst []byte, d time.Duration) []byte {
	milliseconds := render.CeilMilliseconds(d)
	return append(strconv.AppendInt(dst, milliseconds/1000, 10), '.', '0'+byte(milliseconds/100%10), '0'+byte(milliseconds/10%10), '0'+byte(milliseconds%10))
}
