package accesslog

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
)

// A testRequest is a log line with a Unix time in seconds and a unique path.
type testRequest struct {
	second int64
	path   string
}

func formatLines(requests ...testRequest) string {
	var text strings.Builder
	for _, request := range requests {
		fmt.Fprintf(&text, "192.0.2.1 - - [%s] \"GET %s HTTP/1.1\" 200 9\n", time.Unix(request.second, 0).UTC().Format(commonLayout), request.path)
	}
	return text.String()
}

// openLog writes contents to 0.log, 1.log and so on in a temporary working
// directory, and opens them.
func openLog(t *testing.T, opts Options, contents ...string) *Log {
	t.Helper()
	t.Chdir(t.TempDir())
	var paths []string
	for i, content := range contents {
		paths = append(paths, fmt.Sprint(i, ".log"))
		if err := os.WriteFile(paths[i], []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if opts.Horizon = time.Minute; opts.Stdin != nil {
		paths = append(paths, "-")
	}
	l, err := Open(paths, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return l
}

func assertEntries(t *testing.T, l *Log, expected []testRequest, expectedStats Stats) {
	t.Helper()
	var actual []testRequest
	stats, err := l.Read(func(entries []Entry) {
		for _, e := range entries {
			actual = append(actual, testRequest{e.Time / 1e6, e.Path})
		}
	})
	if err != nil || !reflect.DeepEqual(stats, expectedStats) {
		t.Errorf("got %+v and %v, expected %+v", stats, err, expectedStats)
	}
	if !slices.Equal(actual, expected) {
		t.Errorf("got %d entries %.200s, expected %d %.200s", len(actual), fmt.Sprint(actual), len(expected), fmt.Sprint(expected))
	}
}

func compressGzip(text string) string {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	fmt.Fprint(w, text)
	w.Close()
	return compressed.String()
}

// generateJitteredRequests returns enough requests to fill several chunks, with
// timestamps up to one minute out of order.
func generateJitteredRequests(fileIndex int) (requests []testRequest) {
	random := rand.New(rand.NewPCG(1, uint64(fileIndex)))
	for i := range int64(12_000) {
		requests = append(requests, testRequest{int64(fileIndex*500) + i/10 + random.Int64N(61), fmt.Sprintf("/%d/%d", fileIndex, i)})
	}
	return requests
}

func sortByTime(requests []testRequest) []testRequest {
	return slices.SortedStableFunc(slices.Values(requests), func(a, b testRequest) int { return cmp.Compare(a.second, b.second) })
}

func TestMergeMatchesStableSort(t *testing.T) {
	a, b, c := generateJitteredRequests(2), generateJitteredRequests(0), generateJitteredRequests(1)
	var bytesRead, totalBytes int64
	l := openLog(t, Options{Stdin: strings.NewReader(compressGzip(formatLines(c...))), MultiPass: true, Progress: func(d, t int64) { bytesRead, totalBytes = d, t }},
		formatLines(a...), compressGzip(formatLines(b[:99]...))+compressGzip(formatLines(b[99:]...)))
	for range 2 {
		assertEntries(t, l, sortByTime(slices.Concat(a, b, c)), Stats{LineCount: 36_000})
		if bytesRead != totalBytes || totalBytes == 0 {
			t.Errorf("progress ended at %d of %d", bytesRead, totalBytes)
		}
	}
}

func TestEncodingsAndLineEndings(t *testing.T) {
	requests := generateJitteredRequests(0)
	text := formatLines(requests...)
	utf16Text, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	for name, content := range map[string]string{
		"CRLF":             strings.ReplaceAll(text, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(text, "\n", "\r"),
		"byte-order marks": "\uFEFF" + formatLines(requests[:5]...) + "\uFEFF" + formatLines(requests[5:]...),
		"blank lines":      "\n" + strings.ReplaceAll(text, "\n", "\n \t\n\n"),
		"no final newline": strings.TrimSpace(text),
		"UTF-16":           utf16Text,
	} {
		t.Run(name, func(t *testing.T) {
			assertEntries(t, openLog(t, Options{}, content), sortByTime(requests), Stats{LineCount: 12_000})
		})
	}
}

func TestLateLinesAreCountedAndClamped(t *testing.T) {
	l := openLog(t, Options{}, formatLines(testRequest{1000, "/a"}, testRequest{1000, "/b"}, testRequest{940, "/edge"}, testRequest{939, "/late"}, testRequest{1001, "/c"}))
	assertEntries(t, l, []testRequest{{940, "/edge"}, {940, "/late"}, {1000, "/a"}, {1000, "/b"}, {1001, "/c"}}, Stats{LineCount: 5, LateCount: 1})
}

func TestSingleFutureTimestampDoesNotAdvanceWatermark(t *testing.T) {
	requests := []testRequest{{1, "/a"}, {4e9, "/wrong"}, {2, "/b"}, {3, "/c"}}
	assertEntries(t, openLog(t, Options{}, formatLines(requests...)), sortByTime(requests), Stats{LineCount: 4})
}

func TestSkippedLinesReportLineNumbers(t *testing.T) {
	requests := append(generateJitteredRequests(0), testRequest{2000, "/long"})
	longLine := strings.TrimSpace(formatLines(requests[12_000])) + strings.Repeat(" x", 2*chunkSize) + "\n"
	l := openLog(t, Options{}, "\r\n?\r\n"+formatLines(requests[:12_000]...)+longLine+strings.Repeat("?", chunkSize+9)+"\n"+strings.Repeat("?\n", 9))
	expected := Stats{LineCount: 12_012, SkippedCount: 11}
	for _, line := range []int64{2, 12_004, 12_005, 12_006, 12_007} {
		expected.Problems = append(expected.Problems, Problem{"0.log", line, errFormat.Error()})
	}
	assertEntries(t, l, sortByTime(requests), expected)
}

func TestInvalidFileReturnsError(t *testing.T) {
	validLog := formatLines(generateJitteredRequests(0)...)
	compressed := compressGzip(validLog)
	for content, expected := range map[string]string{
		"\n\nhello\n":                  "1.log: no line is a valid access log entry; line 3: it is not in",
		compressed[:len(compressed)/2]: "1.log: the gzip stream is truncated",
	} {
		if _, err := openLog(t, Options{}, validLog, content).Read(func([]Entry) {}); !strings.HasPrefix(fmt.Sprint(err), expected) {
			t.Errorf("got %v, expected %s", err, expected)
		}
	}
	if err := os.Symlink("0.log", "current.log"); err != nil {
		t.Fatal(err)
	}
	for expected, paths := range map[string][]string{
		"duplicate log file":                      {"-", "-"},
		"0.log and current.log are the same file": {"0.log", "1.log", "current.log"},
		"is a directory":                          {"."},
		"missing.log":                             {"missing.log"},
	} {
		if _, err := Open(paths, Options{}); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("got %v, expected %s", err, expected)
		}
	}
}

func TestReadFailsOnlyIfAllFilesAreEmpty(t *testing.T) {
	assertEntries(t, openLog(t, Options{}, "", formatLines(testRequest{1, "/a"}), compressGzip("")), []testRequest{{1, "/a"}}, Stats{LineCount: 1})
	if _, err := openLog(t, Options{}, "", "\n").Read(func([]Entry) {}); fmt.Sprint(err) != "the log is empty" {
		t.Errorf("got %v, expected the empty log error", err)
	}
}

func TestFindMissingFieldsScansToEOF(t *testing.T) {
	text := formatLines(generateJitteredRequests(0)...)
	l := openLog(t, Options{ExtraFields: []string{"headers.Referer"}}, text+formatLines(testRequest{2000, "/?q"}), text, "")
	actual, nonEmptyFileCount, err := l.FindMissingFields([]string{"query", "status", "headers.Referer"})
	if expected := (map[string][]string{"query": {"1.log"}, "headers.Referer": {"0.log", "1.log"}}); err != nil || nonEmptyFileCount != 2 || !reflect.DeepEqual(actual, expected) {
		t.Errorf("got %v of %d and %v, expected %v of 2", actual, nonEmptyFileCount, err, expected)
	}
}
