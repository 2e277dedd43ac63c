package httpadapter

import (
	"context"
	"net/http"
	"reflect"
	"time"
)

// This file finds the status of a handler that wrote nothing to its Response, because
// a web framework writes the status through another writer, or later.

// lateStatusTimeout is the maximum time to wait for echo's error handler to write a status.
const lateStatusTimeout = time.Second

// getRecordedStatus returns the status that a writer such as gin's has recorded, or else
// 200, which net/http sends for a handler that wrote nothing.
func getRecordedStatus(w http.ResponseWriter) int {
	if recorder, ok := w.(interface{ Status() int }); ok && recorder.Status() != 0 {
		return recorder.Status()
	}
	return http.StatusOK
}

// An echoResponse is an *echo.Response of version 4 or 5. It is matched by structure,
// so that Weir does not depend on echo.
type echoResponse struct {
	addBeforeHook func(func())
	status        *int
}

// findEchoResponse returns the last echo response in w's Unwrap chain. Middleware may remove
// the outer wrappers before the error handler runs.
func findEchoResponse(w http.ResponseWriter) (response echoResponse, found bool) {
	for {
		if hooks, ok := w.(interface{ Before(func()) }); ok {
			if v := reflect.ValueOf(w); v.Kind() == reflect.Pointer && v.Elem().Kind() == reflect.Struct {
				if field := v.Elem().FieldByName("Status"); field.IsValid() && field.Type() == reflect.TypeFor[int]() {
					response, found = echoResponse{hooks.Before, field.Addr().Interface().(*int)}, true
				}
			}
		}
		wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			return response, found
		}
		w = wrapper.Unwrap()
	}
}

// awaitStatus calls onStatus once: with the status that echo is about to send or, on
// another goroutine, with 200 if the request ends without one.
func (e echoResponse) awaitStatus(ctx context.Context, onStatus func(int)) {
	if _, ok := ctx.Deadline(); ok {
		// Timeout middleware cancels its context before the error handler runs.
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, lateStatusTimeout)
	stop := context.AfterFunc(ctx, func() { onStatus(http.StatusOK) })
	e.addBeforeHook(func() {
		defer cancel()
		if stop() {
			onStatus(*e.status)
		}
	})
}
