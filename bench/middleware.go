package main

import (
	"net/http"
	"net/url"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

// weirMiddleware calls the handler directly, to exclude the cost of an HTTP server.
var weirMiddleware = newImplementation(bothCores, "Weir", func(h *harness, w workload, b redisBackend) instance {
	p, err := policy.Parse("weir.yaml", []byte(w.formatPolicy()))
	h.requireNoError(err)
	lim, err := weir.New(h.newStoreOption(w, b, nil))
	h.requireNoError(err)
	handler := httplimit.New(p, lim)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusOK) }))

	paths := make([]string, max(w.ruleCount, 1))
	for i := range paths {
		paths[i] = w.newRequest(formatKey(i)).path
	}
	newCallers := func(_ *harness, callerCount int) (callers []requestFunc) {
		for range callerCount {
			keyHeader, response := []string{""}, &statusWriter{header: http.Header{}}
			req := &http.Request{Method: http.MethodGet, URL: new(url.URL), RemoteAddr: "203.0.113.7:4711", Header: http.Header{"X-Api-Key": keyHeader}, Body: http.NoBody}
			callers = append(callers, func(key string) (bool, error) {
				keyHeader[0], req.URL.Path = key, paths[parseKeyNumber(key)%len(paths)]
				req.RequestURI = req.URL.Path
				clear(response.header)
				handler.ServeHTTP(response, req)
				if lim.Degraded() {
					return false, errDegraded
				}
				return isAllowedStatus(response.status, nil)
			})
		}
		return callers
	}
	return instance{newCallers: newCallers}
})

// A statusWriter is an http.ResponseWriter that discards the body.
type statusWriter struct {
	header http.Header
	status int
}

func (w *statusWriter) Header() http.Header         { return w.header }
func (w *statusWriter) WriteHeader(status int)      { w.status = status }
func (w *statusWriter) Write(p []byte) (int, error) { return len(p), nil }
