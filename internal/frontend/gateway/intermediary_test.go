package gateway

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// The upload lasts longer than lingerTimeout, and exceeds the socket buffers.
func TestRefusalReachesClientThatReadsOnlyAfterItsUpload(t *testing.T) {
	const chunkCount, chunkSize = 40, 128 << 10
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream(bodyPolicy, f.failIfForwarded)
	conn := f.dialGateway().sendText(formatUploadHead("refused", chunkCount*chunkSize))
	for range chunkCount {
		time.Sleep(lingerTimeout * 11 / 10 / chunkCount)
		_, err := conn.Write(make([]byte, chunkSize))
		f.requireNoError(err)
	}
	f.assertEqual("status", conn.readResponse().StatusCode, 429)
}

func TestUpgradeRequiredKeepsUpgrade(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Connection", "Upgrade")
			if w.Header().Set("Upgrade", "websocket"); r.URL.Path == "/required" {
				w.WriteHeader(http.StatusUpgradeRequired)
			}
		})
		expected := "426 [websocket] [Upgrade]"
		if f.useHTTP2 {
			expected = "426 [] []" // HTTP/2 forbids both fields
		}
		for path, expected := range map[string]string{"/required": expected, "/": "200 [] []"} {
			res := f.sendGet(path)
			f.assertEqual(path, fmt.Sprint(res.StatusCode, res.Header["Upgrade"], res.Header["Connection"]), expected)
		}
	})
}

func TestMaxForwards(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) { w.Header()["X-Received"] = r.Header["Max-Forwards"] })
		for _, c := range []struct{ method, value, expected string }{
			{"OPTIONS", "0", "200 []"},
			{"OPTIONS", "1", "200 [0]"},
			{"OPTIONS", "many", "200 [many]"},
			{"TRACE", "0", "501 []"},
			{"TRACE", "10", "200 [9]"},
			{"GET", "0", "200 [0]"},
		} {
			res := f.sendRequest(f.newRequest(c.method, "/", nil, "Max-Forwards", c.value))
			f.assertEqual(c.method+" "+c.value, fmt.Sprint(res.StatusCode, res.Header["X-Received"]), c.expected)
		}
	})
}

func TestViaIsAppended(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, strings.Join(r.Header["Via"], ", ")) })
		expected := "1.1 weir"
		if f.useHTTP2 {
			expected = "2 weir"
		}
		f.assertEqual("first proxy", f.sendGet("/").bodyText, expected)
		f.assertEqual("second proxy", f.sendGet("/", "Via", "1.0 cdn").bodyText, "1.0 cdn, "+expected)
		if !f.useTLS {
			f.assertEqual("HTTP/1.0", f.dialGateway().sendText("GET / HTTP/1.0\r\n\r\n").readResponse().bodyText, "1.0 weir")
		}
	})
}

func TestClientIPHeaderCannotBeForgedOrRemoved(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream("client_ip_header: CF-Connecting-IP\ntrusted_proxies: 127.0.0.1\nlimits: {api: {key: ip, rate: 1/h}}", func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, r.Header["Cf-Connecting-Ip"], r.Header["Cf_connecting_ip"], r.Trailer)
		})
		const forged = "192.0.2.1"
		requests := []*http.Request{
			f.newRequest("POST", "/", io.MultiReader(strings.NewReader("body"))),
			f.newRequest("GET", "/", nil, "CF_Connecting_IP", forged),
		}
		requests[0].Trailer = http.Header{"Cf-Connecting-Ip": {forged}, "Cf_connecting_ip": {forged}}
		if !f.useHTTP2 {
			requests = append(requests, f.newRequest("GET", "/", nil, "Connection", "cf-connecting-ip"))
		}
		for i, req := range requests {
			client := fmt.Sprint("203.0.113.", i+1)
			req.Header.Set("CF-Connecting-IP", client)
			// An HTTP/1.1 upstream receives the declared trailer names, without values.
			actual := strings.NewReplacer("Cf-Connecting-Ip:[] ", "", "Cf_connecting_ip:[]", "").Replace(f.sendRequest(req).bodyText)
			f.assertEqual("upstream's fields", actual, "["+client+"] [] map[]")
			f.assertEqual("status of the client's next request", f.sendGet("/", "CF-Connecting-IP", client).StatusCode, 429)
		}
		for _, client := range []string{forged, ""} {
			f.assertEqual("status of "+cmp.Or(client, "the proxy"), f.sendGet("/", "CF-Connecting-IP", client).StatusCode, 200)
		}
	})
}
