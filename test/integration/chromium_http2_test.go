package integration

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
	"github.com/weir/weir/internal/testutil/testprogram"
)

// The upstream sends the second event only after the page has received the first.
const http2PageScript = `(async () => {
	const body = "0123456789abcdef".repeat(400000), results = [performance.getEntriesByType("navigation")[0].nextHopProtocol];
	results.push(await (await fetch("/echo", {method: "POST", body})).text() === body);
	const events = new EventSource("/events"), receiveEvent = () => new Promise((resolve, reject) => {
		events.onmessage = event => resolve(event.data);
		events.onerror = reject;
	});
	results.push(await receiveEvent());
	results.push((await Promise.all([receiveEvent(), fetch("/continue")]))[0]);
	events.close();
	for (const options of [{}, {method: "POST", body}]) {
		const response = await fetch("/refused", options);
		results.push(response.status, (await response.json()).limit);
	}
	return results.join(" ");
})().catch(String).then(text => window.result = text), ""`

// Chromium uses HTTP/2 only over TLS.
func TestChromiumOverHTTP2(t *testing.T) {
	program := testprogram.Find(t, "chromium", "chromium-browser", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
	eventReceived := make(chan struct{})
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/echo":
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		case "/events":
			w.Header().Set("Content-Type", "text/event-stream")
			for _, event := range []string{"first", "second"} {
				fmt.Fprintf(w, "data: %s\n\n", event)
				_ = http.NewResponseController(w).Flush()
				select {
				case <-eventReceived:
				case <-r.Context().Done():
				}
			}
		case "/continue":
			close(eventReceived)
		default:
			fmt.Fprint(w, "<!doctype html><title>page</title>")
		}
	}))
	defer upstream.Close()
	certs := testcert.New(t)
	keyHash := sha256.Sum256(testutil.Must(x509.ParseCertificate(certs.ServerConfig().Certificates[0].Certificate[0])).RawSubjectPublicKeyInfo)
	node := startNode(t, fmt.Sprintf(`
upstream: %q
tls: {cert_file: %q, key_file: %q}
limits: {closed: {when: {path: /refused}, rate: 0}}`, upstream.URL, certs.Server.CertFile, certs.Server.KeyFile))

	ctx, cancel := context.WithTimeout(t.Context(), 3*testutil.WaitTimeout)
	defer cancel()
	browser, closeBrowser := chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("ignore-certificate-errors-spki-list", base64.StdEncoding.EncodeToString(keyHash[:])),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // required to run Chromium as root
	)...)
	defer closeBrowser()
	tab, closeTab := chromedp.NewContext(browser)
	defer closeTab()
	if err := chromedp.Do(tab, chromedp.Navigate("https://"+node.Addr(server.Proxy))); err != nil {
		t.Fatal(err)
	}
	testutil.Must(chromedp.Run(tab, chromedp.Evaluate[string](http2PageScript)))
	var actual string
	testutil.WaitUntil(t, "the script's result", func() bool {
		actual = testutil.Must(chromedp.Run(tab, chromedp.Evaluate[string](`window.result ?? ""`)))
		return actual != ""
	})
	if expected := "h2 true first second 429 closed 429 closed"; actual != expected {
		t.Errorf("the page read %q, expected %q", actual, expected)
	}
}
