package gateway

import (
	"context"
	"crypto/sha256"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testprogram"
)

const nodeClient = `
const [url, caFile, uploadFile] = process.argv.slice(1), {origin, pathname} = new URL(url);
const session = http2.connect(origin, {ca: caFile && fs.readFileSync(caFile)});
const stream = session.request({":path": pathname, ":method": uploadFile ? "POST" : "GET"});
if (uploadFile) fs.createReadStream(uploadFile).pipe(stream);
stream.on("end", () => session.destroy()).pipe(process.stdout);`

// buildClientArgs returns the arguments with which program prints the response body of url.
// caFile and uploadFile may be empty.
func buildClientArgs(program, url, caFile, uploadFile string) (args []string) {
	switch program {
	case "curl":
		args = []string{"--disable", "--silent", "--show-error", "--no-buffer", "--noproxy", "*", "--http2-prior-knowledge", url}
		if caFile != "" {
			args = append(args, "--cacert", caFile)
		}
		if uploadFile != "" {
			args = append(args, "--data-binary", "@"+uploadFile)
		}
	case "nghttp":
		if args = []string{url}; uploadFile != "" {
			args = append(args, "--data", uploadFile)
		}
	case "node":
		args = []string{"--eval", nodeClient, url, caFile, uploadFile}
	}
	return args
}

func TestHTTP2ClientPrograms(t *testing.T) {
	t.Parallel()
	content := make([]byte, 6<<20) // exceeds the gateway's connection window
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	contentFile := filepath.Join(t.TempDir(), "content")
	if err := os.WriteFile(contentFile, content, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, program := range []string{"curl", "nghttp", "node"} {
		t.Run(program, func(t *testing.T) {
			testprogram.Find(t, program)
			runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) { runClientProgram(f, program, contentFile, content) })
		})
	}
}

func runClientProgram(f *fixture, program, contentFile string, content []byte) {
	streamStarted := make(chan struct{})
	f.startWithUpstream("limits: {closed: {when: {path: /refused}, rate: 0}}", func(w http.ResponseWriter, r *http.Request) {
		f.assertEqual("Via", r.Header.Get("Via"), "2 weir")
		switch r.URL.Path {
		case "/upload":
			hash := sha256.New()
			_, _ = io.Copy(hash, r.Body)
			_, _ = w.Write(hash.Sum(nil))
		case "/download":
			_, _ = w.Write(content)
		case "/stream":
			writeAndFlush(w, string(content[:32<<10])) // exceeds the program's output buffer
			select {
			case <-streamStarted:
				_, _ = w.Write(content[32<<10 : 64<<10])
			case <-r.Context().Done():
			}
		}
	})
	ctx, cancel := context.WithTimeout(f.Context(), testutil.WaitTimeout)
	defer cancel()
	var caFile string
	if f.useTLS {
		caFile = f.certs.CAFile
	}
	runProgram := func(path, uploadFile string) string {
		cmd, stderr := exec.CommandContext(ctx, program, buildClientArgs(program, f.buildURL(path), caFile, uploadFile)...), new(strings.Builder)
		cmd.Stderr = stderr
		stdout := testutil.Must(cmd.StdoutPipe())
		f.requireNoError(cmd.Start())
		output := f.readAll(io.LimitReader(stdout, 1))
		if path == "/stream" {
			close(streamStarted)
		}
		output += f.readAll(stdout)
		if err := cmd.Wait(); err != nil {
			f.Errorf("%s: %v: %s", path, err, stderr)
		}
		return output
	}
	expectedHash := sha256.Sum256(content)
	f.assertEqual("hash of the upload", runProgram("/upload", contentFile), string(expectedHash[:]))
	f.assertEqual("download", runProgram("/download", ""), string(content))
	f.assertEqual("stream", runProgram("/stream", ""), string(content[:64<<10]))
	refusal := f.sendGet("/refused").bodyText
	f.assertEqual("refusal", runProgram("/refused", ""), refusal)
	f.assertEqual("refusal of an upload", runProgram("/refused", contentFile), refusal)
}

func TestGRPCLargeMessages(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) {
		f.startGateway("upstream: " + f.startGRPCUpstream())
		ctx, client := f.dialGRPC()
		var calls sync.WaitGroup
		for _, letter := range "abc" { // the three messages together exceed the gateway's connection window
			calls.Go(func() {
				var reply wrapperspb.StringValue
				text := strings.Repeat(string(letter), 3<<20)
				f.assertEqual("error", client.Invoke(ctx, "/test.Echo/Say", wrapperspb.String(text), &reply), nil)
				f.assertEqual("reply", reply.GetValue(), text)
			})
		}
		calls.Wait()
	})
}

// The cancellations exceed the burst of resets that a connection may send without responses.
func TestGRPCCancellationsDoNotEndOtherCalls(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) {
		f.startGateway("upstream: " + f.startGRPCUpstream())
		ctx, client := f.dialGRPC()
		description := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
		echoMessage := func(stream grpc.ClientStream) error {
			_ = stream.SendMsg(wrapperspb.String("hello")) // RecvMsg returns the cause of a failure
			return stream.RecvMsg(new(wrapperspb.StringValue))
		}
		longCall := testutil.Must(client.NewStream(ctx, description, "/test.Echo/Chat"))
		f.requireNoError(echoMessage(longCall))
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				for i := range 150 {
					callCtx, cancel := context.WithCancel(ctx)
					stream, err := client.NewStream(callCtx, description, "/test.Echo/Chat")
					if err == nil && i%2 == 0 {
						err = echoMessage(stream)
					}
					cancel()
					if f.assertEqual("error before the cancellation", err, nil); err != nil {
						return
					}
				}
			})
		}
		callers.Wait()
		f.assertEqual("error of the long call", echoMessage(longCall), nil)
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[]")
		client.Close()
		f.waitForReservedBytes(0)
	})
}
