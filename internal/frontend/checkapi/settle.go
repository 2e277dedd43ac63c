package checkapi

import (
	"errors"
	"net/http"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
)

// A settleRequest is the body of /v1/settle or /v1/renew.
type settleRequest struct {
	reservation string
	status      int64
	cost        costField
}

// readSettleRequest parses the request body, and responds with 400 if it is invalid.
// It accepts "cost" and "status" only if isSettle is set.
func readSettleRequest(c *fasthttp.RequestCtx, isSettle bool) (s settleRequest, ok bool) {
	err := parseJSON(c.PostBody(), func(reader jsonReader) error {
		return reader.readObject("the body", func(name string) (err error) {
			switch {
			case name == "reservation":
				s.reservation, err = reader.readScalar("", name)
			case !isSettle:
				err = newUnknownFieldError(name, "reservation")
			case name == "status":
				s.status, err = reader.readInt(name, 100, 599)
			case name == "cost":
				err = s.cost.readJSON(reader)
			default:
				err = newUnknownFieldError(name, "reservation", "cost", "status")
			}
			return err
		})
	})
	if err == nil && s.reservation == "" {
		err = errors.New("reservation is missing; /v1/check returns one if a limit has concurrent, count, or a cost with settle")
	}
	if err != nil {
		writeError(c, http.StatusBadRequest, err.Error())
	}
	return s, err == nil
}

func (s *Server) handleSettle(c *fasthttp.RequestCtx) {
	request, ok := readSettleRequest(c, true)
	if !ok {
		return
	}
	switch err := s.opts.Engine.Settle(s.decisionCtx, request.reservation, int(request.status), request.cost.getAmount(), request.cost.limitCosts); {
	case err == nil:
		writeJSON(c, http.StatusOK, []byte(`{"settled":true}`))
	case errors.Is(err, engine.ErrReservationClosed): // 200, so that a retry after a lost response succeeds
		writeJSON(c, http.StatusOK, append(render.AppendJSON([]byte(`{"settled":false,"reason":`), err.Error()), '}'))
	default:
		writeReservationError(c, err)
	}
}

func (s *Server) handleRenew(c *fasthttp.RequestCtx) {
	request, ok := readSettleRequest(c, false)
	if !ok {
		return
	}
	newReservation, err := s.opts.Engine.Renew(s.decisionCtx, request.reservation)
	if err != nil {
		writeReservationError(c, err)
		return
	}
	writeJSON(c, http.StatusOK, append(render.AppendJSON([]byte(`{"reservation":`), newReservation), '}'))
}

func writeReservationError(c *fasthttp.RequestCtx, err error) {
	switch {
	case errors.Is(err, engine.ErrMalformedReservation), errors.Is(err, engine.ErrInvalidCost):
		writeError(c, http.StatusBadRequest, err.Error())
	case errors.Is(err, engine.ErrReservationClosed):
		writeError(c, http.StatusConflict, err.Error())
	default:
		writeError(c, http.StatusServiceUnavailable, "the rate limit store is unavailable or overloaded")
	}
}
