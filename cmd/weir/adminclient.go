package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/weir/weir/internal/server/admin"
)

const (
	adminTokenVariable = "WEIR_ADMIN_TOKEN"
	adminTimeout       = 15 * time.Second
)

// adminFlags holds the flags of the commands that call the admin API.
type adminFlags struct {
	Admin string `help:"Admin listener of any node; ${default} by default. The token is read from WEIR_ADMIN_TOKEN." default:"http://127.0.0.1:8089" env:"WEIR_ADMIN" placeholder:"URL"`
	JSON  bool   `help:"Print the response as JSON."`
}

// mutationFlags holds the flags of the commands that modify server state.
type mutationFlags struct {
	adminFlags
	Reason string `placeholder:"TEXT" help:"Reason to record in the log."`
}

// callAndPrint calls the admin API at path, with POST if body is not nil. It prints the
// response as JSON if --json is set, and otherwise with printResult.
func (f adminFlags) callAndPrint[Response any](path string, body any, printResult func(Response)) error {
	var result Response
	if err := f.callAPI(path, body, &result); err != nil {
		return err
	}
	if f.JSON {
		return printJSON(result)
	}
	printResult(result)
	return nil
}

func (f adminFlags) callAPI(path string, body, result any) error {
	method, bodyReader := http.MethodGet, io.Reader(nil)
	if body != nil {
		encoded, _ := json.Marshal(body)
		method, bodyReader = http.MethodPost, bytes.NewReader(encoded)
	}
	request, err := http.NewRequest(method, f.buildBaseURL()+path, bodyReader)
	if err != nil || request.URL.Hostname() == "" {
		return fmt.Errorf("--admin: %q is not a URL such as http://127.0.0.1:8089", f.Admin)
	}
	request.Header.Set("Content-Type", "application/json")
	if token := readAdminToken(); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Client{Timeout: adminTimeout}).Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("cannot reach Weir at %s: %w; set --admin to a node's admin listener", request.URL.Host, urlErr.Err)
	}
	defer response.Body.Close()

	var apiError admin.Error
	if response.StatusCode != http.StatusOK {
		result = &apiError
	}
	if err := json.NewDecoder(response.Body).Decode(result); err != nil || response.StatusCode != http.StatusOK && apiError.Message == "" {
		return fmt.Errorf("%s returned %s with a body that is not a Weir admin API response; check --admin", request.URL.Host, response.Status)
	}
	if apiError.Message != "" {
		return errors.New(apiError.Message)
	}
	return nil
}

// buildBaseURL converts --admin to a URL. It also accepts the formats of --admin-listen:
// port, :port and host:port.
func (f adminFlags) buildBaseURL() string {
	base := strings.TrimRight(f.Admin, "/")
	if port, err := strconv.ParseUint(strings.TrimPrefix(base, ":"), 10, 16); err == nil {
		base = fmt.Sprint("127.0.0.1:", port)
	}
	if !strings.Contains(f.Admin, "://") {
		return "http://" + base
	}
	return base
}

// readAdminToken trims whitespace, since a token read from a file often ends in a newline.
func readAdminToken() string { return strings.TrimSpace(os.Getenv(adminTokenVariable)) }

// printTable prints rows in columns under the space-separated names in header, if any.
// It collapses whitespace in each cell, so that a tab or newline cannot break the layout.
func printTable(header string, rows [][]any) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	if header != "" {
		fmt.Fprintln(table, strings.ReplaceAll(header, " ", "\t"))
	}
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = strings.Join(strings.Fields(fmt.Sprint(cell)), " ")
		}
		printLine(table, "%s", strings.Join(cells, "\t"))
	}
	_ = table.Flush()
}

func printNote(note string) {
	if note != "" {
		printLine(os.Stderr, "weir: note: %s", note)
	}
}
