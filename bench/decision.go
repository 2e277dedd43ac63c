package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/http"
	"unsafe"

	descriptor "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/valyala/fasthttp"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/transport/rawconn"
)

// grpcPrefixLen is the size in bytes of a gRPC message's prefix: the compression flag and
// the length.
const grpcPrefixLen = 5

type descriptorEntry = descriptor.RateLimitDescriptor_Entry

var rlsProtocol = protocol{
	buildRequest: func(w workload, key string) request {
		rlsRequest := &rls.RateLimitRequest{Domain: "bench"}
		for _, entries := range append([][]*descriptorEntry{{{Key: "api_key", Value: key}}}, w.feature.extraDescriptors...) {
			rlsRequest.Descriptors = append(rlsRequest.Descriptors, &descriptor.RateLimitDescriptor{Entries: entries})
		}
		message, _ := proto.Marshal(rlsRequest) // Marshal fails only on invalid UTF-8.
		return request{
			method: http.MethodPost, path: rls.RateLimitService_ShouldRateLimit_FullMethodName,
			headers: []header{{"content-type", "application/grpc"}, {"te", "trailers"}},
			body:    append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...),
		}
	},
	// Only the first field, overall_code, is parsed, to save CPU time on the load core.
	isAllowed: func(status int, body []byte) (bool, error) {
		if status == http.StatusOK && len(body) >= grpcPrefixLen+2 && uint64(body[grpcPrefixLen]) == protowire.EncodeTag(1, protowire.VarintType) {
			switch rls.RateLimitResponse_Code(body[grpcPrefixLen+1]) {
			case rls.RateLimitResponse_OK:
				return true, nil
			case rls.RateLimitResponse_OVER_LIMIT:
				return false, nil
			}
		}
		return false, fmt.Errorf("status %d: %.200q", status, body)
	},
}

const rlsPolicy = "attributes: {api_key: {}}\nlimits:\n  api: {key: api_key, QUOTA}\n"

var multiDescriptorFeature = feature{
	policyTemplate: rlsPolicy + `
  address: {key: ip, rate: 1000000000/h}
  writes: {when: {method: POST, path: /api}, key: global, rate: 10000000/s}
`,
	extraDescriptors: [][]*descriptorEntry{
		{{Key: "remote_address", Value: "203.0.113.7"}},
		{{Key: "method", Value: "POST"}, {Key: "path", Value: "/api/items?page=3"}},
	},
}

// formatEnvoyConfig returns the workload's limit in envoyproxy/ratelimit's format, which
// supports only fixed windows.
func (w workload) formatEnvoyConfig() string {
	return fmt.Sprintf("domain: bench\ndescriptors:\n  - {key: api_key, rate_limit: {unit: day, requests_per_unit: %d}}\n", w.limit)
}

var (
	libraryOnlyCheck  = newLibraryOnlyBaseline("check", endpoint{protocol: checkProtocol})
	libraryOnlyRLS    = newLibraryOnlyBaseline("rls", endpoint{protocol: rlsProtocol, http2: true})
	emptyHandlerCheck = newEmptyHandlerBaseline(libraryOnlyCheck)
	emptyHandlerRLS   = newEmptyHandlerBaseline(libraryOnlyRLS)
)

// newLibraryOnlyBaseline returns a server that receives the same requests as Weir and only
// charges their keys through the library. Compared with the empty handler, it shows the
// cost of the Redis round trip.
func newLibraryOnlyBaseline(helperName string, e endpoint) implementation {
	return newServerImplementation("library call alone", func(h *harness, w workload, b redisBackend) instance {
		helper := h.startHelper(serverCore, helperName, b.url)
		e.addr, e.workload = helper.addr, w
		inst := e.newInstance(helper.serverProcess)
		inst.skipExactness = true
		return inst
	})
}

// newEmptyHandlerBaseline returns baseline without Redis, which makes it admit every
// request without parsing it.
func newEmptyHandlerBaseline(baseline implementation) implementation {
	return baseline.newVariant("empty handler", func(w *workload) { w.store = storeMemory })
}

// serveBareCheck serves /v1/check with fasthttp on rawconn connections, as Weir's decision
// listener does. If lim is nil, it charges nothing.
func serveBareCheck(l net.Listener, lim *weir.Limiter) error {
	return (&fasthttp.Server{NoDefaultServerHeader: true, LazyRequestTime: true, Handler: func(c *fasthttp.RequestCtx) {
		if lim != nil {
			_, keySuffix, _ := bytes.Cut(c.PostBody(), []byte(keyPrefix))
			if _, err := lim.Allow(background, unsafe.String(&keySuffix[0], keyWidth-len(keyPrefix))); err != nil {
				c.SetStatusCode(http.StatusServiceUnavailable)
			}
		}
		c.SetContentType("application/json")
		c.SetBodyString(`{"allowed":true}`)
	}}).Serve(rawconn.WrapListener(l))
}

// serveBareRLS serves RLS on Weir's gRPC server, with the same tuning. If lim is nil, it
// charges nothing.
func serveBareRLS(l net.Listener, lim *weir.Limiter) error {
	return envoy.NewServer(func(_ context.Context, req *rls.RateLimitRequest, _ *envoy.Reply) (err error) {
		if lim != nil {
			_, err = lim.Allow(background, req.Descriptors[0].Entries[0].Value)
		}
		return err
	}, nil).Serve(l)
}
