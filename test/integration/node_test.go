package integration

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
)

const token = "open-sesame"

var client = &http.Client{Transport: &http.Transport{}}

// startNode runs a node with every listener on a free port.
func startNode(t *testing.T, text string, opts ...compiler.Option) *server.Server {
	t.Helper()
	return startNodeWithStore(t, text, nil, opts...)
}

// startNodeWithStore is startNode with a [server.Options.WrapStore], which may be nil.
func startNodeWithStore(t *testing.T, text string, wrapStore func(server.Store) server.Store, opts ...compiler.Option) *server.Server {
	t.Helper()
	for _, field := range []string{"listen", "admin_listen", "decision_listen", "rls_listen"} {
		opts = append(opts, compiler.Set("the test", field, "127.0.0.1:0"))
	}
	node, err := server.New(server.Options{
		Load:          func() (*compiler.File, error) { return compiler.Parse("weir.yaml", []byte(text), opts...) },
		Log:           slog.New(slog.NewTextHandler(t.Output(), nil)),
		DecisionToken: token,
		WrapStore:     wrapStore,
	})
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- node.Run(ctx) }()
	t.Cleanup(func() {
		client.CloseIdleConnections()
		stop()
		if err := <-stopped; err != nil {
			t.Error(err)
		}
	})
	return node
}

type response struct {
	status int
	header http.Header
	body   string
}

// sendRequest takes headers as alternating names and values.
func sendRequest(t *testing.T, method, url, body string, headers ...string) response {
	t.Helper()
	req := testutil.Must(http.NewRequest(method, url, strings.NewReader(body)))
	for i := 0; i < len(headers); i += 2 {
		req.Header.Add(headers[i], headers[i+1])
	}
	resp, err := client.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	return response{resp.StatusCode, resp.Header, string(testutil.Must(io.ReadAll(resp.Body)))}
}

// readCodeBlocks returns the fenced code blocks of docs/page whose info string is label.
func readCodeBlocks(t *testing.T, page, label string) (blocks []string) {
	t.Helper()
	text := string(testutil.Must(os.ReadFile("../../docs/" + page)))
	for _, match := range regexp.MustCompile("(?s)```"+label+"\n(.*?)```").FindAllStringSubmatch(text, -1) {
		blocks = append(blocks, match[1])
	}
	if blocks == nil {
		t.Fatalf("%s has no %s block", page, label)
	}
	return blocks
}
