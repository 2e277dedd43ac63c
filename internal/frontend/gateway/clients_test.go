package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/testutil"
)

func TestCurl(t *testing.T) {
	runOnTopologies(t, clientTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {api: {rate: 3/h}}", echoBody)
		version, options := "1.1", []string{"--http1.1"}
		switch {
		case f.useHTTP2 && f.useTLS:
			version, options = "2", []string{"--http2"}
		case f.useHTTP2:
			version, options = "2", []string{"--http2-prior-knowledge"}
		case !f.useTLS:
			options = []string{"--http2"} // sends Upgrade: h2c, which the gateway ignores
		}
		if f.useTLS {
			options = append(options, "--cacert", f.certs.CAFile)
		}
		runCurl := func(stdin string, args ...string) string {
			args = append(args, "--silent", "--show-error", "--noproxy", "*", "--max-time", "20", "--write-out", " %{http_code} %{http_version}", f.buildURL("/"))
			cmd := exec.CommandContext(f.Context(), "curl", append(append([]string{"--disable"}, options...), args...)...)
			cmd.Stdin = strings.NewReader(stdin)
			out, err := cmd.CombinedOutput()
			f.assertEqual("curl's error", err, nil)
			return string(out)
		}
		largeBody := strings.Repeat("x", 2<<20) // curl sends Expect: 100-continue at this size
		f.assertEqual("form body", runCurl("", "--data", "a=b"), "a=b 200 "+version)
		f.assertEqual("large body", runCurl(largeBody, "--data-binary", "@-"), largeBody+" 200 "+version)
		f.assertEqual("streamed body", runCurl("piped", "--upload-file", "-"), "piped 200 "+version)
		f.assertEqual("refused", strings.HasSuffix(runCurl(""), "} 429 "+version), true)
	})
}

func TestWebSocket(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP1, tlsHTTP1}, func(f *fixture) {
		f.startWithUpstream(shortTimeouts+"limits: {slots: {concurrent: 1}, api: {rate: 1000000/365d}}", func(w http.ResponseWriter, r *http.Request) {
			ws, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{"chat"}})
			if err != nil {
				return
			}
			stream := websocket.NetConn(f.Context(), ws, websocket.MessageText)
			defer stream.Close()
			_, _ = io.Copy(stream, stream)
		})
		ctx, cancel := context.WithTimeout(f.Context(), testutil.WaitTimeout)
		defer cancel()
		ws, res, err := websocket.Dial(ctx, f.buildURL("/"), &websocket.DialOptions{HTTPClient: f.client, Subprotocols: []string{"chat"}}) //nolint:bodyclose // Dial owns res.Body
		f.requireNoError(err)
		f.assertEqual("handshake", ws.Subprotocol()+" "+res.Header.Get("X-RateLimit-Remaining"), "chat 999999")

		stream := websocket.NetConn(ctx, ws, websocket.MessageText)
		fmt.Fprint(stream, "hello")
		f.assertNextBytes(stream, "hello")
		time.Sleep(longerThanTimeouts)
		largeBody := strings.Repeat("x", 30_000)
		fmt.Fprint(stream, largeBody)
		f.assertNextBytes(stream, largeBody)

		f.assertEqual("status while the WebSocket is open", f.sendGet("/").StatusCode, 429)
		f.requireNoError(stream.Close())
		testutil.WaitUntil(f, "the concurrency slot to be released", func() bool { return f.sendGet("/").StatusCode == http.StatusUpgradeRequired })
	})
}

// echoGRPCStream serves any gRPC method. It echoes messages until it receives "stop".
func echoGRPCStream(_ any, stream grpc.ServerStream) error {
	md, _ := metadata.FromIncomingContext(stream.Context())
	stream.SetTrailer(metadata.MD{"seen": md["x-key"]})
	for {
		var message wrapperspb.StringValue
		switch err := stream.RecvMsg(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.GetValue() == "stop":
			return status.Error(codes.Aborted, "stop requested")
		}
		if err := stream.SendMsg(&message); err != nil {
			return err
		}
	}
}

func (f *fixture) startGRPCUpstream() (url string) {
	options := []grpc.ServerOption{grpc.UnknownServiceHandler(echoGRPCStream)}
	if f.upstreamScheme == "https" {
		options = append(options, grpc.Creds(credentials.NewTLS(f.certs.ServerConfig())))
	}
	server, listener := grpc.NewServer(options...), f.newListener()
	go func() { _ = server.Serve(listener) }()
	f.Cleanup(server.Stop)
	return f.upstreamScheme + "://" + listener.Addr().String()
}

func (f *fixture) dialGRPC() (context.Context, *grpc.ClientConn) {
	transportCredentials := insecure.NewCredentials()
	if f.useTLS {
		transportCredentials = credentials.NewTLS(f.certs.ClientConfig())
	}
	client, err := grpc.NewClient("passthrough:///"+f.addr, grpc.WithTransportCredentials(transportCredentials), grpc.WithNoProxy())
	f.requireNoError(err)
	f.Cleanup(func() { client.Close() })
	ctx, cancel := context.WithTimeout(f.Context(), testutil.WaitTimeout)
	f.Cleanup(cancel)
	return metadata.AppendToOutgoingContext(ctx, "x-key", "k"), client
}

func TestGRPCUnary(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) {
		f.startGateway(fmt.Sprintf(`routes:
  - {path: /test.Echo, upstream: %q}
  - {path: /test.Down, upstream: %q}
limits: {api: {rate: 4/h, key: headers.X-Key}}`, f.startGRPCUpstream(), f.newUnreachableUpstream()))
		ctx, client := f.dialGRPC()
		var reply wrapperspb.StringValue
		var header, trailer metadata.MD
		invokeMethod := func(method, text string) codes.Code {
			return status.Code(client.Invoke(ctx, method, wrapperspb.String(text), &reply, grpc.Header(&header), grpc.Trailer(&trailer)))
		}
		f.assertEqual("status", invokeMethod("/test.Echo/Say", "hello"), codes.OK)
		f.assertEqual("reply and metadata", fmt.Sprint(reply.GetValue(), header["x-ratelimit-remaining"], trailer["seen"]), "hello[3] [k]")
		f.assertEqual("the upstream's error", invokeMethod("/test.Echo/Say", "stop"), codes.Aborted)
		f.assertEqual("unreachable upstream", invokeMethod("/test.Down/Say", ""), codes.Unavailable)
		f.assertEqual("no route", invokeMethod("/test.Other/Say", ""), codes.Unimplemented)
		f.assertEqual("over the limit", invokeMethod("/test.Echo/Say", ""), codes.ResourceExhausted)
		f.assertEqual("retry-after count", len(trailer["retry-after"]), 1)
	})
}

func TestGRPCStream(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) {
		f.startGateway(shortTimeouts + "upstream: " + f.startGRPCUpstream())
		ctx, client := f.dialGRPC()
		stream, err := client.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/test.Echo/Chat")
		f.requireNoError(err)
		time.Sleep(longerThanTimeouts)
		var reply wrapperspb.StringValue
		for _, text := range []string{"one", strings.Repeat("x", 200_000), "three"} {
			f.requireNoError(stream.SendMsg(wrapperspb.String(text)))
			f.requireNoError(stream.RecvMsg(&reply))
			f.assertEqual("reply", reply.GetValue(), text)
		}
		// The server ends the call while the client's side is still open.
		f.requireNoError(stream.SendMsg(wrapperspb.String("stop")))
		f.assertEqual("status", status.Convert(stream.RecvMsg(&reply)).Message(), "stop requested")
	})
}
