package checkapi

import (
	"context"
	"encoding/json/v2"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v4"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

// A fakeClock changes only when advance is called.
type fakeClock struct{ elapsed atomic.Int64 }

func (c *fakeClock) now() time.Time          { return time.Unix(1_800_000_000, c.elapsed.Load()) }
func (c *fakeClock) advance(d time.Duration) { c.elapsed.Add(int64(d)) }
func (c *fakeClock) newStore() weir.Store {
	return weir.NewMemoryStore(weir.MemoryOptions{Clock: c.now})
}

type testNode struct {
	*Server
	t      testing.TB
	addr   string
	client *http.Client
}

func newServer(policyYAML string, store weir.Store, token string) *Server {
	p := testutil.Must(compiler.Parse("weir.yaml", []byte(policyYAML)))
	e := engine.New(p.Policy, testutil.Must(weir.New(weir.WithStore(store), weir.WithLogger(testutil.DiscardLogger))), testutil.DiscardLogger)
	return New(Options{Engine: e, Settings: p.Proxy, RLS: envoy.New(e, testutil.DiscardLogger).ShouldRateLimitJSON, Token: token, Log: testutil.DiscardLogger})
}

func startServer(t testing.TB, s *Server) *testNode {
	l := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	n := &testNode{s, t, l.Addr().String(), &http.Client{Transport: &http.Transport{}}}
	var serveGroup sync.WaitGroup
	serveGroup.Go(func() { _ = s.Serve(l) })
	t.Cleanup(func() {
		n.client.CloseIdleConnections()
		_ = s.Shutdown(context.Background())
		serveGroup.Wait()
	})
	return n
}

func startNode(t testing.TB, policyYAML string, store weir.Store) *testNode {
	return startServer(t, newServer(policyYAML, store, ""))
}

type response struct {
	status int
	header http.Header
	body   string
}

// getField returns the value at the dot-separated path in r.body: a string unquoted, any
// other value as JSON, and "" if it is absent. An empty path selects the whole body.
func (r response) getField(path string) string {
	var document any
	if json.Unmarshal([]byte(r.body), &document) != nil {
		return ""
	}
	switch value := selectPath(document, path).(type) {
	case nil:
		return ""
	case string:
		return value
	default:
		return string(testutil.Must(json.Marshal(value)))
	}
}

// selectPath returns the value at path, or nil. In an array, a segment is an index, "*"
// for all elements, or "name=text" for the first element whose member name equals text.
func selectPath(value any, path string) any {
	if path == "" {
		return value
	}
	segment, rest, _ := strings.Cut(path, ".")
	if object, ok := value.(map[string]any); ok {
		return selectPath(object[segment], rest)
	}
	array, _ := value.([]any)
	name, text, isFilter := strings.Cut(segment, "=")
	var selected []any
	for i, element := range array {
		if segment == "*" {
			selected = append(selected, selectPath(element, rest))
		} else if segment == strconv.Itoa(i) || isFilter && selectPath(element, name) == text {
			return selectPath(element, rest)
		}
	}
	if selected == nil {
		return nil
	}
	return selected
}

// sendRequest takes headers as alternating names and values.
func (n *testNode) sendRequest(method, path, body string, headers ...string) response {
	req := testutil.Must(http.NewRequest(method, "http://"+n.addr+path, strings.NewReader(body)))
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	resp, err := n.client.Do(req)
	testutil.Must(0, err)
	defer resp.Body.Close()
	return response{resp.StatusCode, resp.Header, string(testutil.Must(io.ReadAll(resp.Body)))}
}

// postJSON sends body and validates the request and the response against docs/openapi.yaml.
func (n *testNode) postJSON(path, body string) response {
	n.t.Helper()
	actual := n.sendRequest(http.MethodPost, path, body)
	operation := "/paths/" + strings.ReplaceAll(path, "/", "~1") + "/post"
	if actual.status == http.StatusOK {
		n.assertMatchesSchema(operation+"/requestBody", body)
		n.assertMatchesSchema(operation+"/responses/200", actual.body)
	} else {
		n.assertMatchesSchema("/components/responses/Error", actual.body)
	}
	return actual
}

var (
	schemaMutex       sync.Mutex
	getSchemaCompiler = sync.OnceValue(func() *jsonschema.Compiler {
		var document any
		compiler := jsonschema.NewCompiler()
		if err := yaml.Unmarshal(testutil.Must(os.ReadFile("../../../docs/openapi.yaml")), &document); err != nil {
			panic(err)
		}
		return testutil.Must(compiler, compiler.AddResource("openapi.json", document))
	})
)

func (n *testNode) assertMatchesSchema(pointer, body string) {
	n.t.Helper()
	schemaMutex.Lock()
	defer schemaMutex.Unlock()
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(body))
	if err == nil {
		err = getSchemaCompiler().MustCompile("openapi.json#" + pointer + "/content/application~1json/schema").Validate(document)
	}
	if err != nil {
		n.t.Errorf("%s: %v", body, err)
	}
}

// assertFields posts body and checks the response. expected alternates field paths and values.
func (n *testNode) assertFields(path, body string, expected ...string) response {
	n.t.Helper()
	actual := n.postJSON(path, body)
	for i := 0; i < len(expected); i += 2 {
		if value := actual.getField(expected[i]); value != expected[i+1] {
			n.t.Errorf("%s %s: %s is %q, expected %q, in %d %s", path, body, expected[i], value, expected[i+1], actual.status, actual.body)
		}
	}
	return actual
}
