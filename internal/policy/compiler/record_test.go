package compiler_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

func TestInvalidRecordOrHeaderReportsOneProblemAndNoSecret(t *testing.T) {
	const service = "attributes: {a: {from: headers.K, lookup_url: 'http://a'}}\n"
	for text, expected := range map[string]string{
		service + "limits: {l: {key: a, rate: 1/s}}":                                                   "is a record, which only",
		service + "request_headers: {X-A: 'hunter2 {{a}}'}":                                            "is a record, which only",
		service + "tests: [{request: GET /, attributes: {a: k}, expect: {allowed: 1}}]":                "a test calls no lookup_url",
		"attributes: {a: {lookup_url: 'http://a'}}":                                                    "add from",
		"attributes: {a: {from: a.id, lookup_url: 'http://a'}}":                                        "circular",
		"attributes: {a: {from: ip, lookup_url: 'ftp://u:hunter2@a'}}":                                 "not an http or https URL",
		"attributes: {a: {from: ip, lookup_url: 'http://a/{{value}}'}}":                                "takes no placeholder",
		"attributes: {a: {from: ip, lookup_url: 'http://a', lookup: {}}}":                              "not both",
		"attributes: {a: {from: ip, lookup_url: 'http://a', cache: 0s}}":                               "0s",
		"attributes: {a: {from: ip, lookup_url: 'http://a', lookup_headers: {A: \"hunter2\\nB: c\"}}}": "one line",
		"attributes: {a: {from: ip, cache: 1s}}":                                                       "cache requires lookup_url",
		"attributes: {a: {from: host, lookup: {k: {id: 1}, hunter2: text}}}":                           "mixes records",
		"attributes: {a: {from: host, lookup: {k: text}}}\nlimits: {l: {key: a.id, rate: 1/s}}":        "but a has none",
		"request_headers: {A: 'hunter2 {{nothing}}'}":                                                  `unknown attribute "nothing"`,
		"request_headers: {A: 'hunter2 {{ip'}":                                                         "no closing braces",
		"request_headers: {A: \"${SECRET}\\r\\nB: c\"}":                                                "one line",
		"request_headers: {A: 'hunter2 ${UNSET}'}":                                                     "UNSET is not set",
		"request_headers: {A:Bearer hunter2}":                                                          "not a header name",
		"request_headers: {A: {{ip}}}":                                                                 "double quotes",
		"request_headers: {content_length: 1}":                                                         "cannot be set",
		"routes: [{request_headers: {X-A: a, x_a: b}}]":                                                "another spelling",
	} {
		_, err := compiler.Parse("weir.yaml", []byte(text), withTestEnv)
		if message := fmt.Sprint(err); !strings.Contains(message, expected) || strings.Contains(message, "\n") || strings.Contains(message, "hunter2") {
			t.Errorf("%s\nerror: %s\nexpected one problem with %q", text, message, expected)
		}
	}
}

// evaluateFirstHeader returns the first request header of p for a request whose header K is key.
func evaluateFirstHeader(t *testing.T, p *compiler.File, key string) string {
	t.Helper()
	var e policy.Evaluation
	if err := e.Run(p.Policy, &policy.Input{Request: &policy.StaticRequest{RawPath: "/", Header: http.Header{"K": {key}}}}); err != nil {
		t.Fatal(err)
	}
	return e.RequestHeaders[0].Value
}

func TestVariableInRequestHeaderIsLiteralText(t *testing.T) {
	p := testutil.Must(compiler.Parse("weir.yaml", []byte(`request_headers: {A: "{{headers.K}} ${KEY}"}`),
		compiler.WithEnv(func(string) (string, bool) { return "{{path}}\n", true })))
	testutil.AssertEqual(t, "value", evaluateFirstHeader(t, p, "k"), "k {{path}}")
	testutil.AssertEqual(t, "description", strings.Join(p.DescribeRequestHeaders(), ""), "Sets A from headers.K.")
}

func compileWithCSV(t *testing.T, content, template string) (*compiler.File, error) {
	directory := t.TempDir()
	testutil.AssertNoError(t, os.WriteFile(filepath.Join(directory, "accounts.CSV"), []byte(content), 0o600))
	text := "attributes: {a: {from: headers.K, lookup: accounts.CSV}}\nrequest_headers: {X-A: '" + template + "'}"
	return compiler.Parse(filepath.Join(directory, "weir.yaml"), []byte(text))
}

func TestCSVAsSpreadsheetsSaveIt(t *testing.T) {
	const clean = "key,id,plan\nk1,café,pro\nk2,b,\ntrial-*,t,free\n"
	for name, content := range map[string]string{
		"clean":             clean,
		"BOM and CRLF":      "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(clean, "\n", "\r"),
		"UTF-16 with tabs":  testutil.Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(clean, ",", "\t"))),
		"semicolons":        strings.ReplaceAll(clean, ",", ";"),
		"a separator line":  "sep=;\n" + strings.ReplaceAll(clean, ",", ";"),
		"blank rows":        "\n,,\n" + clean + ",,\n \n",
		"an empty column":   strings.ReplaceAll(clean, "\n", ",\n"),
		"spaces and quotes": "\"key\", \"ID\", Plan \nk1 , \"café\", pro\nk2,b,\"\"\ntrial-*,t,free",
		"concatenated":      clean + clean,
	} {
		p, err := compileWithCSV(t, content, "{{a.id}}/{{a.plan}}")
		if err != nil || len(p.Warnings) > 0 {
			t.Fatalf("%s: error %v, file %v", name, err, p)
		}
		for key, expected := range map[string]string{"k1": "café/pro", "k2": "", "trial-1": "t/free", "key": ""} {
			testutil.AssertEqual(t, name+": "+key, evaluateFirstHeader(t, p, key), expected)
		}
	}
	testutil.AssertEqual(t, "two columns", evaluateFirstHeader(t, testutil.Must(compileWithCSV(t, "key,plan\nk1,pro", "{{a}}")), "k1"), "pro")
}

func TestCSVProblemsNameTheLineAndNoKey(t *testing.T) {
	for content, expected := range map[string]string{
		"\n":                                         "accounts.CSV: the file is empty",
		"Accounts,,\nkey,id,plan":                    ":1: the header has one column",
		"key,,plan":                                  ":1: column 2 of the header has no name",
		"key,id,ID":                                  ":1: columns 2 and 3",
		"key,id,plan\n\nhunter2,a":                   ":3: the row has 2 cells",
		"key,id,plan\nhunter2,a,1,000":               ":2: the row has 4 cells",
		"key,id,plan\n,a,b":                          ":2: the first cell",
		"key,id,plan\nhunter2,\"a,b\nk,a,b":          ":2: not valid CSV",
		"key,id,plan\nhunter2,caf\xe9,b":             ":2: the line is not UTF-8",
		"key,id,plan\nhunter2,a,b\nhunter2,a,c":      ":3: another key is equal",
		"key,id,plan\nhunter2,a,\"1,000\"":           ":2: column 3 has a number with a separator",
		"key;id;plan\nhunter2;a;1.000.000/month":     ":2: column 3 has a number with a separator",
		"hunter2,id,pro\nk,b,pro":                    ":1: the first row is the header",
		"key,name,plan\nhunter2,a,b":                 `no record of a has the field "id"`,
		strings.Repeat(",", 70_000) + "\nkey\nvalue": ":2: the header has one column",
	} {
		p, err := compileWithCSV(t, content, "{{a.id}}")
		if err == nil {
			err = p.Warnings
		}
		if message := err.Error(); !strings.Contains(message, expected) || strings.Contains(message, "\n") || strings.Contains(message, "hunter2") {
			t.Errorf("%.40q: got %q, expected one problem with %q", content, message, expected)
		}
	}
}
