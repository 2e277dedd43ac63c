package main

import (
	"io"
	"net"
	"os"

	"github.com/valyala/fasthttp"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/testcert"
	"github.com/weir/weir/internal/transport/rawconn"
)

// An upstreamKind is the protocol of the server behind a proxy.
type upstreamKind int

const (
	upstreamHTTP upstreamKind = iota
	// upstreamHTTPS offers only HTTP/1.1, because nginx's proxy_pass cannot use HTTP/2.
	upstreamHTTPS
	upstreamGRPC
)

// These environment variables pass the certificate's paths to the https-upstream helper.
const (
	certFileEnvVar = "BENCH_CERT_FILE"
	keyFileEnvVar  = "BENCH_KEY_FILE"
)

// startUpstream starts an upstream on the load core. caFile is empty unless kind is
// upstreamHTTPS.
func (h *harness) startUpstream(kind upstreamKind) (addr, caFile string) {
	switch kind {
	case upstreamHTTPS:
		certs := testcert.New(h)
		return h.startHelper(loadCore, "https-upstream", "", certFileEnvVar+"="+certs.Server.CertFile, keyFileEnvVar+"="+certs.Server.KeyFile).addr, certs.CAFile
	case upstreamGRPC:
		return h.startHelper(loadCore, "grpc-upstream", "").addr, ""
	default:
		return h.startHelper(loadCore, "upstream", "").addr, ""
	}
}

func serveUpstream(l net.Listener, _ *weir.Limiter) error {
	return newUpstreamServer().Serve(rawconn.WrapListener(l))
}

func serveHTTPSUpstream(l net.Listener, _ *weir.Limiter) error {
	return newUpstreamServer().ServeTLS(rawconn.WrapListener(l), os.Getenv(certFileEnvVar), os.Getenv(keyFileEnvVar))
}

// serveGRPCUpstream serves every method name as a unary call that echoes its message.
func serveGRPCUpstream(l net.Listener, _ *weir.Limiter) error {
	// Static windows disable the PING frames with which gRPC estimates bandwidth.
	return grpc.NewServer(grpc.NumStreamWorkers(128), grpc.StaticStreamWindowSize(mebibyte), grpc.StaticConnWindowSize(mebibyte),
		grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
			var message wrapperspb.StringValue
			if err := stream.RecvMsg(&message); err != nil {
				return err
			}
			return stream.SendMsg(&message)
		})).Serve(l)
}

const maxBodyBytes = 10 * mebibyte

// newUpstreamServer returns a server that discards the request body and responds with N
// bytes for ?size=N, a JSON usage object for ?usage, and otherwise "ok".
func newUpstreamServer() *fasthttp.Server {
	content := make([]byte, maxBodyBytes)
	return &fasthttp.Server{
		StreamRequestBody: true, MaxRequestBodySize: 64 << 10, ReadBufferSize: 16 << 10,
		Handler: func(c *fasthttp.RequestCtx) {
			if c.IsPost() {
				_, _ = io.Copy(io.Discard, c.RequestBodyStream()) // The proxy detects a failed upload itself.
			}
			switch size := c.QueryArgs().GetUintOrZero("size"); {
			case size > 0:
				c.Response.SetBodyRaw(content[:min(size, maxBodyBytes)])
			case c.QueryArgs().Has("usage"):
				c.SetContentType("application/json")
				c.SetBodyString(`{"id":"reply","text":"Hello.","usage":{"output_tokens":2}}`)
			default:
				c.SetBodyString("ok")
			}
		},
	}
}
