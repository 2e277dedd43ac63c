package envoy

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	units "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// writeFiles writes alternating names and contents to a new directory, and returns its path.
func writeFiles(t testing.TB, files ...string) string {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(dir, files[i])
		testutil.Must(0, os.MkdirAll(filepath.Dir(path), 0o700))
		testutil.Must(0, os.WriteFile(path, []byte(files[i+1]), 0o600))
	}
	return dir
}

func loadConfig(t testing.TB, settings config.Envoy, text string) *Config {
	settings.Config = writeFiles(t, "edge.yaml", text)
	return testutil.Must(Load(settings))
}

func newService(policyText string, c *Config, store weir.Store) *Service {
	p := testutil.Must(compiler.Parse("weir.yaml", []byte(policyText)))
	s := New(engine.New(p.Policy, testutil.Must(weir.New(weir.WithStore(store), weir.WithLogger(testutil.DiscardLogger))), testutil.DiscardLogger), testutil.DiscardLogger)
	s.SetConfig(c)
	return s
}

func startRedis(t testing.TB, now func() time.Time) weir.Store {
	store := testutil.Must(redisstore.New(redistest.Start(t).URL(), redisstore.Options{Timeout: 30 * time.Second, Clock: now}))
	t.Cleanup(store.Close)
	return store
}

func dialServer(t testing.TB, server *Server) *grpc.ClientConn {
	l := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	conn := testutil.Must(grpc.NewClient(l.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(windowSize), grpc.WithStaticConnWindowSize(windowSize)))
	t.Cleanup(func() {
		conn.Close()
		_ = server.Shutdown(context.Background())
	})
	return conn
}

func callService(t testing.TB, s *Service, req *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	return rls.NewRateLimitServiceClient(dialServer(t, NewServer(s.ShouldRateLimit, nil))).ShouldRateLimit(t.Context(), req)
}

// parseRequest parses descriptors separated by "|", as in "a=1 b=2 | c=3". Among the
// entries, "x3" sets the request's hits_addend, "+3" or "-3" sets the descriptor's
// hits_addend, "@3/MINUTE" sets the descriptor's limit override, and "in:NAME" sets the
// domain.
func parseRequest(text string) *rls.RateLimitRequest {
	req := &rls.RateLimitRequest{Domain: "edge"}
	for part := range strings.SplitSeq(text, "|") {
		d := new(common.RateLimitDescriptor)
		for word := range strings.FieldsSeq(part) {
			amount, unit, _ := strings.Cut(word[1:], "/")
			n, _ := strconv.ParseUint(amount, 10, 64)
			switch key, value, isEntry := strings.Cut(word, "="); {
			case isEntry:
				d.Entries = append(d.Entries, &entry{Key: key, Value: value})
			case word[0] == 'x':
				req.HitsAddend = uint32(n)
			case word[0] == '+' || word[0] == '-':
				d.HitsAddend, d.IsNegativeHits = wrapperspb.UInt64(n), word[0] == '-'
			case word[0] == '@':
				d.Limit = &common.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: uint32(n), Unit: units.RateLimitUnit(units.RateLimitUnit_value[unit])}
			default:
				req.Domain = strings.TrimPrefix(word, "in:")
			}
		}
		req.Descriptors = append(req.Descriptors, d)
	}
	return req
}

// formatResponse formats a response as in "OVER: ok 2 of 3/MINUTE in 45s | over 0 of ...".
func formatResponse(resp *rls.RateLimitResponse, err error) string {
	if err != nil {
		return fmt.Sprint(status.Code(err), ": ", status.Convert(err).Message())
	}
	formatCode := func(c rls.RateLimitResponse_Code) string { return strings.TrimSuffix(c.String(), "_LIMIT") }
	var parts []string
	for _, st := range resp.Statuses {
		text := fmt.Sprint(strings.ToLower(formatCode(st.Code)), " ", st.LimitRemaining)
		if l := st.CurrentLimit; l != nil {
			multiplier := strings.TrimPrefix(fmt.Sprint(l.UnitMultiplier.GetValue()), "0")
			text += fmt.Sprintf(" of %d/%s%s in %ds", l.RequestsPerUnit, multiplier, l.Unit, st.DurationUntilReset.GetSeconds())
		}
		parts = append(parts, text)
	}
	text := formatCode(resp.OverallCode) + ": " + strings.Join(parts, " | ")
	var body struct{ Limit, Reason string }
	if json.Unmarshal(resp.RawBody, &body) == nil && body.Limit == "" {
		text += " (" + body.Reason + ")"
	}
	return text
}

// runScript runs a script over gRPC, on each store. A line is "REQUEST -> RESPONSE", where
// RESPONSE may end in "...", or a duration by which to advance the clock. The clock starts
// 15.5 s after midnight UTC.
func runScript(t *testing.T, policyText string, c *Config, script string) {
	for _, name := range []string{"memory", "redis"} {
		t.Run(name, func(t *testing.T) {
			var elapsed atomic.Int64
			now := func() time.Time { return time.Unix(20_833*86_400+15, 5e8+elapsed.Load()) }
			store := weir.NewMemoryStore(weir.MemoryOptions{Clock: now})
			if name == "redis" {
				store = startRedis(t, now)
			}
			client := rls.NewRateLimitServiceClient(dialServer(t, NewServer(newService(policyText, c, store).ShouldRateLimit, nil)))
			for line := range strings.Lines(strings.TrimSpace(script)) {
				input, expected, isRequest := strings.Cut(strings.TrimSpace(line), " -> ")
				if !isRequest {
					elapsed.Add(int64(testutil.Must(time.ParseDuration(input))))
					continue
				}
				actual := formatResponse(client.ShouldRateLimit(t.Context(), parseRequest(input)))
				if start, partial := strings.CutSuffix(expected, "..."); actual != expected && (!partial || !strings.HasPrefix(actual, start)) {
					t.Errorf("%s\n  actual %s\nexpected %s", input, actual, expected)
				}
			}
		})
	}
}
