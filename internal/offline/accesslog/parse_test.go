package accesslog

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

const (
	commonPrefix = `192.0.2.1 - - [02/Mar/2026:10:00:07 +0100] `
	albPrefix    = `h2 2026-03-02T09:00:07.000000Z app/shop/1f2e `
	basicEntry   = "09:00:07 192.0.2.1 GET  /a  200  [ ]"
)

// validLines maps a line to its expected time, address, method, host, path, query,
// status, X-Forwarded-For, User-Agent and X-Api-Key.
var validLines = map[string]string{
	commonPrefix + `"GET /a HTTP/1.1" 200 9`:                                        basicEntry,
	commonPrefix + `"GET /a" "200" "9"`:                                             basicEntry,
	commonPrefix + `"GET /a" 200 -`:                                                 basicEntry,
	commonPrefix + "\t\"GET /a HTTP/1.1\"\t200  9 \"-\" \"-\" 0.012 up=1":           basicEntry,
	commonPrefix + `"GET /a?q=1 HTTP/2.0" 404 9 "-" "say \"hi\" \x41\\" "10.1.1.1"`: `09:00:07 192.0.2.1 GET  /a q=1 404 10.1.1.1 [say "hi" A\ ]`,
	commonPrefix + `"GET /a HTTP/1.1" 200 9 "-" "Mozi`:                              basicEntry,
	commonPrefix + `"GET /a HTTP/1.1" 20`:                                           "09:00:07 192.0.2.1 GET  /a  0  [ ]",
	commonPrefix + `"GET /a HT`:                                                     "09:00:07 192.0.2.1 GET  /a  0  [ ]",
	commonPrefix + `"OPTIONS * HTTP/1.1" 200 0`:                                     "09:00:07 192.0.2.1 OPTIONS  *  200  [ ]",
	commonPrefix + `"GET http://h.example/a HTTP/1.1" 200 0`:                        "09:00:07 192.0.2.1 GET h.example /a  200  [ ]",
	"h.example:443 " + commonPrefix + `"GET /a HTTP/1.1" 200 9`:                     "09:00:07 192.0.2.1 GET h.example:443 /a  200  [ ]",
	`::ffff:192.0.2.1 - Ann Lee [02/Mar/2026:09:00:07 +0000] "GET /a" 200 9`:        basicEntry,

	albPrefix + `2001:db8::1:4431 - -1 -1 -1 503 - 1 2 "GET https://h.example:443/a?q HTTP/2.0" "curl" - -`: "09:00:07 2001:db8::1 GET h.example:443 /a q 503  [curl ]",
	albPrefix + `[2001:db8::1]:4431 - 0 0 0 200 200 1 2 "GET https://h.example:443/a HTTP/2.0" "cu`:         "09:00:07 2001:db8::1 GET h.example:443 /a  200  [ ]",

	`{"ts":1772442007.25,"request":{"remote_ip":"10.0.0.1","client_ip":"192.0.2.1","method":"GET","host":"h","uri":"/a?x=\u0026",` +
		`"headers":{"X-Api-Key":["REDACTED"],"User-Agent":["u"],"X-Forwarded-For":["a","b"]},"tls":{"status":1}},"status":200,"resp_headers":{"X-Api-Key":["no"]}}`: "09:00:07.25 192.0.2.1 GET h /a x=& 200 a, b [u ]",
	`{"ClientHost":"198.51.100.1, 192.0.2.1","DownstreamStatus":200,"RequestMethod":"GET","RequestPath":"/a","StartUTC":"2026-03-02T09:00:07Z",` +
		`"request_X-Api-Key":"k","time":"2026-03-02T09:00:59Z"}`: "09:00:07 192.0.2.1 GET  /a  200 198.51.100.1, 192.0.2.1 [ k]",
	`{":authority":"h","downstream_remote_address":"[2001:db8::1]:1","method":"GET","response_code":"200","start_time":"2026-03-02T09:00:07.000Z",` +
		`"user-agent":"-","x-envoy-origin-path":"/a","x-forwarded-for":null}`: "09:00:07 2001:db8::1 GET h /a  200  [ ]",
	`{ "remote_addr" : "192.0.2.1", "time_local" : "02/Mar/2026:09:00:07 +0000", "request" : "GET \/a HTTP/1.1", "status" : 200 }`: basicEntry,
	`{"time":1772442007000,"ip":"192.0.2.1","method":"GET","path":"/a","status":200,"note":"cut sh`:                                basicEntry,
	`{"time":1772442007000000000,"ip":"192.0.2.1","method":"GET","path":"/a","status":200,"x":[{"ip":"}"}]}`:                       basicEntry,
	`{"TIME":" 1772442007","Ip":"192.0.2.1 ","method":" GET ","path":" /a","status":200.0}`:                                        basicEntry,
	`{"time":"2026-03-02 09:00:07","ip":"192.0.2.1","method":"GET","path":"/a","status":200}`:                                      basicEntry,
}

var invalidLines = map[string]error{
	"hello":        errFormat,
	`[{"time":5}]`: errArray,
	`h.example - - [02/Mar/2026:09:00:07 +0000] "GET /a" 200 9`: errAddress,
	`192.0.2.1 - - [31/Feb/2026:09:00:07 +0000] "GET /a" 200 9`: errTime,
	`192.0.2.1 - - [02/Mar/2026:09:00:77 +0000] "GET /a" 200 9`: errTime,
	`192.0.2.1 - - [02/Mar/9026:09:00:07 +0000] "GET /a" 200 9`: errTime,
	commonPrefix + `"-" 408 0`:                                  errRequest,
	commonPrefix + `"" 400 0`:                                   errRequest,
	commonPrefix + `"\x16\x03\x01 /" 400 0`:                     errRequest,
	commonPrefix + `"GET /ite`:                                  errTruncatedRequest,
	albPrefix + `192.0.2.1:1 - 0 0 0 400 - 1 2 "- - - " "-"`:    errRequest,
	`{"level":"info","msg":"started"}`:                          errNoTime,
	`{"time":"NaN"}`:                                            errTime,
	`{"time":5}`:                                                errNoAddress,
	`{"time":5,"ip":"192.0.2.1","method":"GET"}`:                errNoRequest,
	`{"time":5,"ip":"::1","method":"GET","path":"/it`:           errTruncatedJSON,
	`{"ip":"::1","method":"GET","path":"/","ts":1772`:           errTruncatedJSON,
}

func newTestSchema(t testing.TB, mapping map[string]string) *schema {
	s, err := newSchema([]string{"headers.User-Agent", "headers.X-Api-Key"}, mapping)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func describeEntry(s *schema, line string) string {
	b, e := s.parseChunk(line), Entry{ExtraValues: make([]string, 2)}
	if len(b.records) != 1 {
		return fmt.Sprint(b.stats)
	}
	b.popEntry(&e)
	timestamp := strings.TrimPrefix(time.UnixMicro(e.Time).UTC().Format("2006-01-02 15:04:05.999999"), "2026-03-02 ")
	return strings.TrimSpace(fmt.Sprintln(timestamp, e.Address, e.Method, e.Host, e.Path, e.Query, e.Status, e.ForwardedFor, e.ExtraValues))
}

func TestParseLine(t *testing.T) {
	s := newTestSchema(t, nil)
	for line, expected := range validLines {
		if actual := describeEntry(s, line); actual != expected {
			t.Errorf("%s\n  actual %s\nexpected %s", line, actual, expected)
		}
	}
	for line, expected := range invalidLines {
		if _, err := s.newParser().parseLine(line); !errors.Is(err, expected) {
			t.Errorf("%s\n  actual %v\nexpected %v", line, err, expected)
		}
	}
}

func TestMappingOverridesDefaultKeys(t *testing.T) {
	s := newTestSchema(t, map[string]string{"time": "at", "ip": "host", "request": "http.line", "status": "http.response.code", "headers.X-Api-Key": "key"})
	line := `{"time":1,"at":1772442007,"ip":"::1","host":"192.0.2.1","http.line":"GET /a","http":{"response.code":200},"key":7}`
	if actual, expected := describeEntry(s, line), "09:00:07 192.0.2.1 GET  /a  200  [ 7]"; actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
}

// FuzzLine checks that every line is either parsed or counted as skipped, and that
// every entry has a valid time, address and method.
func FuzzLine(f *testing.F) {
	for line := range validLines {
		f.Add(line)
	}
	for line := range invalidLines {
		f.Add(line)
	}
	s := newTestSchema(f, nil)
	f.Fuzz(func(t *testing.T, text string) {
		b := s.parseChunk(text)
		if int64(len(b.records))+b.stats.SkippedCount != b.stats.LineCount {
			t.Fatalf("got %d records with stats %+v, expected LineCount - SkippedCount", len(b.records), b.stats)
		}
		for e := (Entry{ExtraValues: make([]string, 2)}); len(b.records) > 0; {
			if b.popEntry(&e); e.Time < 0 || e.Time >= maxTimeMicros || !e.Address.IsValid() || e.Method == "" {
				t.Fatalf("entry %+v has an invalid time, address or method", e)
			}
		}
	})
}

func TestTruncatedLineYieldsNoPartialValue(t *testing.T) {
	s := newTestSchema(t, nil)
	for line, expected := range validLines {
		for end := range len(line) {
			if b := s.parseChunk(line[:end]); len(b.records) == 0 {
				continue
			}
			for value := range strings.FieldsSeq(strings.NewReplacer("[", "", "]", "").Replace(describeEntry(s, line[:end]))) {
				if value != "0" && !strings.Contains(strings.NewReplacer("[", " ", "]", " ").Replace(" "+expected), " "+value+" ") {
					t.Errorf("%s yields the partial value %q", line[:end], value)
				}
			}
		}
	}
}

func TestParseLineDoesNotAllocate(t *testing.T) {
	p := newTestSchema(t, nil).newParser()
	for _, line := range []string{
		commonPrefix + `"GET /a?b HTTP/1.1" 200 9 "-" "curl"`,
		albPrefix + `192.0.2.1:4431 - 0 0 0 200 200 1 2 "GET https://h.example:443/a HTTP/2.0" "curl"`,
		`{"ts":1772442007.25,"request":{"client_ip":"192.0.2.1","method":"GET","uri":"/a","headers":{"User-Agent":["u"]}},"status":200}`,
		`{"time":"2026-03-02T09:00:07.5Z","ip":"2001:db8::1","method":"GET","path":"/a"}`,
	} {
		if n := testing.AllocsPerRun(10, func() { _, _ = p.parseLine(line) }); n > 0 {
			t.Errorf("%v allocations for %s", n, line)
		}
	}
}
