package checkapi

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/policy"
)

const maxBatchSize = 1000

// A batchRequest is a parsed array of checks.
type batchRequest struct {
	// checks holds at most maxBatchSize checks, and ends before the first that cannot be parsed.
	checks []checkRequest
	// parseErr is the error of the element at index len(checks), if any.
	parseErr error
	// elementCount includes the elements that are not in checks.
	elementCount int
}

// readJSON reads the elements of the top-level array, whose '[' has been consumed.
func (b *batchRequest) readJSON(reader jsonReader) {
	*b = batchRequest{checks: b.checks[:0]}
	for ; reader.NextMember(); b.elementCount++ {
		index := b.elementCount
		if b.parseErr != nil || index >= maxBatchSize {
			reader.SkipValue()
			continue
		}
		b.checks = slices.Grow(b.checks, 1)[:index+1] // unlike append, reuses the element's slices
		if b.parseErr = b.checks[index].readJSON(reader); b.parseErr != nil {
			b.checks = b.checks[:index]
			reader.SkipToDepth(1)
		}
	}
}

// validateBatch returns an error if the batch is too large, or for its first invalid check.
func (s *Server) validateBatch(batch *batchRequest) *policy.RequestError {
	if batch.elementCount > maxBatchSize {
		message := fmt.Sprintf("the batch has %d checks; the maximum is %d", batch.elementCount, maxBatchSize)
		return &policy.RequestError{Status: http.StatusRequestEntityTooLarge, Message: message}
	}
	for i := range batch.checks {
		if err := s.opts.Engine.ValidateInput(batch.checks[i].buildInput()); err != nil {
			return &policy.RequestError{Status: err.Status, Message: fmt.Sprintf("check %d: %s", i+1, err.Message)}
		}
	}
	if batch.parseErr != nil {
		return &policy.RequestError{Status: http.StatusBadRequest, Message: fmt.Sprintf("check %d: %v", len(batch.checks)+1, batch.parseErr)}
	}
	return nil
}

// handleBatch decides the checks in order, each independently. It validates all of them
// first, so an invalid check charges nothing. After that, a store failure is reported
// in the affected check's result and not as the HTTP status.
func (s *Server) handleBatch(c *fasthttp.RequestCtx, buffers *checkBuffers) {
	if err := s.validateBatch(&buffers.batch); err != nil {
		writeError(c, err.Status, err.Message)
		return
	}
	buffers.response = append(buffers.response, '[')
	resultCount := 0
	batch := s.opts.Engine.NewBatch(s.decisionCtx, func(admission *engine.Admission) {
		buffers.response, resultCount = appendSeparator(buffers.response, resultCount), resultCount+1
		if !buffers.appendDecision(admission) {
			buffers.response = fmt.Appendf(buffers.response, `{"allowed":false,"status":%d,"error":%q,"reason":`, admission.Status, http.StatusText(admission.Status))
			buffers.response = append(render.AppendJSON(buffers.response, admission.Reason), `,"headers":{},"limits":[]}`...)
		}
	})
	for i := range buffers.batch.checks {
		check := &buffers.batch.checks[i]
		batch.Add(check.buildInput(), check.dryRun)
	}
	batch.Flush()
	buffers.response = append(buffers.response, ']')
	writeJSON(c, http.StatusOK, buffers.response)
}
