package gateway

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"testing"
	"time"
)

// zeroReader is an infinite stream of 0x00 bytes.
type zeroReader struct{}

func (zeroReader) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// readMemoryUsage returns the bytes that the runtime has mapped and not released to the OS.
func readMemoryUsage() uint64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64()
}

func isRaceEnabled() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// The memory bound is process-wide, so this test must not run in parallel.
func TestLargeBodiesUseBoundedMemory(t *testing.T) {
	const stepBytes, marginBytes = 16 << 20, 64 << 20
	for _, topology := range plainTopologies {
		t.Run(topology.name, func(t *testing.T) {
			f, size := newFixture(t, topology), int64(1<<30)
			if topology.useHTTP2 && isRaceEnabled() {
				size = 192 << 20 // still exceeds maxBytes, and takes a fifth of the time of 1 GiB
			}
			debug.FreeOSMemory()
			maxBytes := 2*readMemoryUsage() + marginBytes // the GC lets the heap retained by other tests double
			discardBody := func(r io.Reader) (totalBytes int64) {
				for buf := make([]byte, 256<<10); ; {
					n, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, io.LimitReader(r, stepBytes), buf)
					if usedBytes := readMemoryUsage(); usedBytes > maxBytes {
						f.Errorf("%d MiB in use after %d MiB, expected at most %d MiB", usedBytes>>20, totalBytes>>20, maxBytes>>20)
					}
					if totalBytes += n; n < stepBytes {
						return totalBytes
					}
				}
			}
			f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
				f.assertEqual("bytes uploaded", discardBody(r.Body), size)
				w.Header().Set("Content-Length", fmt.Sprint(size))
				_, _ = io.CopyN(w, zeroReader{}, size)
			})
			res := f.openResponse(f.newRequest("PUT", "/", io.LimitReader(zeroReader{}, size)).WithContext(f.Context()))
			f.assertEqual("bytes downloaded", discardBody(res.Body), size)
		})
	}
}

// newRequestFuncs returns functions that each make one small keep-alive request,
// with a client and an upstream that allocate nothing themselves.
func newRequestFuncs(f *fixture) map[string]func() {
	f.startGateway("limits: {none: {when: {path: /refused}, rate: 0}, spent: {when: {path: /spent}, rate: 1/365d}, all: {rate: 1000000000/day}}\nupstream: " + f.startRawUpstream(func(c *rawConn) {
		_ = c.SetDeadline(time.Time{})
		for buf, response := make([]byte, 4096), []byte(okResponse); ; {
			if _, err := c.Read(buf); err != nil {
				return
			}
			_, _ = c.Write(response)
		}
	}))
	conn, err := net.Dial("tcp", f.addr)
	f.requireNoError(err)
	f.Cleanup(func() { conn.Close() })
	newRequestFunc := func(request, status string) func() {
		requestBytes, responseBuffer := []byte(request), make([]byte, 4096)
		return func() {
			_, _ = conn.Write(requestBytes)
			if _, err := conn.Read(responseBuffer); err != nil || string(responseBuffer[9:12]) != status {
				f.Fatalf("response %q, error %v; expected status %s", responseBuffer[:12], err, status)
			}
		}
	}
	const header = " HTTP/1.1\r\nHost: a\r\nUser-Agent: test\r\nAccept: */*\r\nConnection: keep-alive\r\n"
	newRequestFunc("GET /spent"+header+"\r\n", "200")()
	return map[string]func(){
		"spent":   newRequestFunc("GET /spent"+header+"\r\n", "429"),
		"GET":     newRequestFunc("GET /items?page=2"+header+"\r\n", "200"),
		"POST":    newRequestFunc("POST /items"+header+"Content-Length: 2\r\n\r\n{}", "200"),
		"refused": newRequestFunc("GET /refused"+header+"\r\n", "429"),
	}
}

func BenchmarkHTTP1(b *testing.B) {
	for _, name := range []string{"GET", "POST", "refused"} {
		b.Run(name, func(b *testing.B) {
			sendRequest := newRequestFuncs(newFixture(b, plainHTTP1))[name]
			b.ReportAllocs()
			for b.Loop() {
				sendRequest()
			}
		})
	}
}
