// Package samplelog generates a synthetic access log of a small web shop, with three
// kinds of client: short-lived visitors that load pages in bursts, a continuous crawler,
// and a periodic password brute-force attack. The output is deterministic for given options.
package samplelog

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"
)

// Options configure [Write].
type Options struct {
	// Format is one of [ListFormats].
	Format    string
	LineCount int
	// PerSecond is the mean request rate. The number of concurrent visitors is
	// proportional to it.
	PerSecond float64
}

// Sample holds the options that generate examples/replay/access.log.
var Sample = Options{Format: "common", LineCount: 3000, PerSecond: 2}

// The arguments of each line format are the time, address, method, target and status.
var formats = map[string]struct{ timeLayout, line string }{
	"common":   {commonTimeLayout, `%[2]s - - [%[1]s] "%[3]s %s HTTP/1.1" %d 5120`},
	"combined": {commonTimeLayout, `%[2]s - - [%[1]s] "%[3]s %s HTTP/1.1" %d 5120 "https://shop.example/" "` + userAgent + `"`},
	"alb": {"2006-01-02T15:04:05.000000Z", `https %s app/shop/1f2e3d4c5b6a7988 %s:50112 10.0.0.7:8080 0.000 0.012 0.000 %[5]d %[5]d 310 5120 ` +
		`"%[3]s https://shop.example:443%s HTTP/1.1" "` + userAgent + `" TLS_AES_128_GCM_SHA256 TLSv1.3 - "-" "shop.example" "-" 0`},
	"caddy": {"", `{"level":"info","ts":%s,"logger":"http.log.access","msg":"handled request","request":{"remote_ip":"%s","remote_port":"50112",` +
		`"client_ip":"%[2]s","proto":"HTTP/2.0","method":"%s","host":"shop.example","uri":"%s","headers":{"User-Agent":["` + userAgent + `"],"Accept":["*/*"]}},` +
		`"bytes_read":0,"user_id":"","duration":0.012,"size":5120,"status":%d,"resp_headers":{"Server":["Caddy"]}}`},
	"traefik": {time.RFC3339Nano, `{"ClientAddr":"%[2]s:50112","ClientHost":"%[2]s","ClientPort":"50112","DownstreamContentSize":5120,"DownstreamStatus":%[5]d,` +
		`"Duration":12000000,"RequestHost":"shop.example","RequestMethod":"%[3]s","RequestPath":"%s","RequestProtocol":"HTTP/2.0","RouterName":"shop@file",` +
		`"StartUTC":"%[1]s","level":"info","msg":""}`},
	"envoy": {"2006-01-02T15:04:05.000Z", `{"start_time":"%s","downstream_remote_address":"%s:50112","method":"%s","path":"%s","response_code":%d,` +
		`"authority":"shop.example","bytes_sent":5120,"duration":12,"protocol":"HTTP/2","user_agent":"` + userAgent + `","x_forwarded_for":null}`},
	"weir": {time.RFC3339Nano, `{"time":"%s","ip":"%s","method":"%s","host":"shop.example","path":"%s","protocol":"HTTP/1.1","status":%d,"bytes":5120,"duration_ms":12}`},
}

const (
	commonTimeLayout = "02/Jan/2006:15:04:05 -0700"
	userAgent        = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
)

// ListFormats returns the supported format names, sorted.
func ListFormats() []string { return slices.Sorted(maps.Keys(formats)) }

// Write writes a log to w. Timestamps are whole seconds, so that all formats encode the
// same requests, and some are 3 seconds out of order, to resemble a real log.
func Write(w io.Writer, opts Options) error {
	format, found := formats[opts.Format]
	if !found || !(opts.PerSecond > 0) {
		return fmt.Errorf("samplelog: PerSecond is %v and Format is %q; PerSecond must be > 0 and Format one of %q", opts.PerSecond, opts.Format, ListFormats())
	}
	writer := bufio.NewWriter(w)
	generator := trafficGenerator{random: rand.New(rand.NewPCG(1, 2)), perSecond: opts.PerSecond}
	for range opts.LineCount {
		r := generator.generateRequest()
		timestamp := fmt.Sprint(r.time.Unix(), ".0")
		if format.timeLayout != "" {
			timestamp = r.time.Format(format.timeLayout)
		}
		if _, err := fmt.Fprintf(writer, format.line+"\n", timestamp, r.client, r.method, r.path, r.status); err != nil {
			return err
		}
	}
	return writer.Flush()
}

type request struct {
	time         time.Time
	client       netip.Addr
	method, path string
	status       int
}

type trafficGenerator struct {
	random         *rand.Rand
	perSecond      float64
	elapsedSeconds float64 // time since startTime
	visitor        netip.Addr
	pendingAssets  int // asset requests remaining in the current page load
}

var (
	startTime         = time.Date(2026, time.March, 2, 9, 0, 0, 0, time.UTC)
	crawlerAddress    = netip.MustParseAddr("203.0.113.7")
	bruteForceAddress = netip.MustParseAddr("198.51.100.23")
)

func (g *trafficGenerator) generateRequest() request {
	const meanBurstSize = 2.6 // requests per burst
	r := request{method: "GET", status: 200}
	if g.pendingAssets > 0 {
		g.pendingAssets--
		r.client, r.path = g.visitor, fmt.Sprintf("/static/%d.webp", g.random.IntN(500))
	} else {
		g.elapsedSeconds += g.random.ExpFloat64() * meanBurstSize / g.perSecond
		switch percentile := g.random.IntN(100); {
		case percentile < 35 && int(g.elapsedSeconds/300)%4 == 1:
			r.client, r.method, r.path, r.status = bruteForceAddress, "POST", "/login", 401
		case percentile >= 55:
			r.client, r.path = crawlerAddress, fmt.Sprint("/items/", g.random.IntN(100_000))
		default:
			g.visitor, g.pendingAssets = g.selectVisitor(), int(g.random.ExpFloat64()*4)
			r.client, r.path = g.visitor, fmt.Sprint("/items/", g.random.IntN(500))
		}
	}
	r.time = startTime.Add(time.Duration(max(int(g.elapsedSeconds)-g.random.IntN(20)/17*3, 0)) * time.Second)
	return r
}

// selectVisitor returns a random active visitor. Each is active for two minutes.
func (g *trafficGenerator) selectVisitor() netip.Addr {
	arrivalRate := g.perSecond / 15
	n := int((g.elapsedSeconds + g.random.Float64()*120) * arrivalRate)
	return netip.AddrFrom4([4]byte{100, 64 + byte(n>>16)%64, byte(n >> 8), byte(n)})
}
