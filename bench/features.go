package main

import (
	"bytes"
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
)

// A feature modifies the base workload, which is one limit keyed on a header of a small
// GET request.
type feature struct {
	// policyTemplate is policy YAML in which QUOTA is replaced by the workload's rate and
	// algorithm fields.
	policyTemplate string
	modifyRequest  func(req *request, key string)
	// extraDescriptors are appended after the api_key descriptor in an RLS request.
	extraDescriptors [][]*descriptorEntry
	// skipExactness is set if the policy does not admit a fixed number of requests.
	skipExactness bool
	// largeRequests lowers the exactness phase's limit, to send fewer requests.
	largeRequests bool
}

// formatPolicy returns the workload's limits as a fragment of a policy file.
func (w workload) formatPolicy() string {
	var text strings.Builder
	if w.ruleCount == 0 {
		text.WriteString(cmp.Or(w.feature.policyTemplate, "limits:\n  api: {key: headers.X-API-Key, QUOTA}\n"))
	} else {
		var limits strings.Builder
		text.WriteString("routes:\n")
		for i := range w.ruleCount {
			fmt.Fprintf(&text, "  - {path: /api/r%d}\n", i)
			fmt.Fprintf(&limits, "  r%d: {when: {path: /api/r%[1]d}, key: headers.X-API-Key, QUOTA}\n", i)
		}
		text.WriteString("limits:\n" + limits.String())
	}
	return strings.ReplaceAll(text.String(), "QUOTA", fmt.Sprintf("rate: %d/%.0fh, algorithm: %v", w.limit, limitPeriod.Hours(), w.algorithm))
}

var multiLimitFeature = feature{policyTemplate: `
limits:
  api: {key: headers.X-API-Key, QUOTA}
  burst: {key: headers.X-API-Key, rate: [100000/s, 1000000/min]}
  address: {key: ip, rate: 1000000000/h}
  backend: {key: global, rate: 10000000/s}
`}

var adaptiveFeature = feature{policyTemplate: `
limits:
  api: {key: headers.X-API-Key, QUOTA}
  backend: {key: global, concurrent: adaptive}
`}

const jwtSecret = "a secret for benchmarks, and for nothing else"

var jwtFeature = feature{
	policyTemplate: `
jwt: {secret: "` + jwtSecret + `"}
limits:
  api: {key: jwt.sub, QUOTA}
`,
	modifyRequest: func(req *request, key string) {
		encodeBase64 := base64.RawURLEncoding.EncodeToString
		signingInput := encodeBase64([]byte(`{"alg":"HS256","typ":"JWT"}`)) + "." + encodeBase64(fmt.Appendf(nil, `{"sub":%q,"exp":4102444800}`, key))
		mac := hmac.New(sha256.New, []byte(jwtSecret))
		mac.Write([]byte(signingInput))
		req.addHeader("authorization", "Bearer "+signingInput+"."+encodeBase64(mac.Sum(nil)))
	},
}

// setJSONBody makes req a POST with about 1 KiB of JSON. The fields that a policy reads
// come last.
func setJSONBody(req *request, key string) {
	req.method = http.MethodPost
	req.addHeader("content-type", "application/json")
	req.body = fmt.Appendf(nil, `{"prompt":%q,"max_tokens":3,"user":%q}`, strings.Repeat("word ", 200), key)
}

var bodyFieldFeature = feature{policyTemplate: "limits:\n  api: {key: body.user, QUOTA}\n", modifyRequest: setJSONBody}

// largeBodyFieldFeature puts the key field after about 400 KiB of chat messages, as in a
// request to an LLM API.
var largeBodyFieldFeature = feature{policyTemplate: bodyFieldFeature.policyTemplate, largeRequests: true, modifyRequest: func(req *request, key string) {
	setJSONBody(req, key)
	message := fmt.Sprintf(`{"role":"user","content":%q},`, strings.Repeat("A line with a \"quotation\", of no great length, from a café.\n", 16))
	req.body = fmt.Appendf(nil, `{"messages":[%s{}],"user":%q}`, strings.Repeat(message, 380), key)
}}

var settlementFeature = feature{
	policyTemplate: `
limits:
  api:
    {key: headers.X-API-Key, QUOTA, cost: {reserve: body.max_tokens, settle: response.body.usage.output_tokens}}
`,
	modifyRequest: func(req *request, key string) {
		setJSONBody(req, key)
		req.path += "?usage"
	},
	skipExactness: true,
}

var concurrencyFeature = feature{policyTemplate: "limits:\n  api: {key: headers.X-API-Key, concurrent: 1000}\n", skipExactness: true}

const userAgent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36"

var browserHeadersFeature = feature{modifyRequest: func(req *request, _ string) {
	req.headers = append(req.headers, []header{
		{"user-agent", userAgent},
		{"accept", "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8"},
		{"accept-encoding", "gzip, deflate, br, zstd"},
		{"accept-language", "en-GB,en;q=0.9,de;q=0.7"},
		{"cache-control", "max-age=0"},
		{"referer", "https://api.example/catalogue/shoes?colour=blue&page=3"},
		{"sec-ch-ua", `"Chromium";v="140", "Not=A?Brand";v="24"`},
		{"sec-ch-ua-mobile", "?0"},
		{"sec-ch-ua-platform", `"Linux"`},
		{"sec-fetch-dest", "document"},
		{"sec-fetch-mode", "navigate"},
		{"sec-fetch-site", "same-origin"},
		{"priority", "u=0, i"},
		{"cookie", "session=" + strings.Repeat("s", 400) + "; consent=" + strings.Repeat("c", 300) + "; theme=dark"},
	}...)
}}

func newUploadFeature(size int) feature {
	return feature{largeRequests: size >= mebibyte, modifyRequest: func(req *request, _ string) {
		req.method, req.body = http.MethodPost, bytes.Repeat([]byte{'x'}, size)
	}}
}

func newDownloadFeature(size int) feature {
	return feature{largeRequests: size >= mebibyte, modifyRequest: func(req *request, _ string) { req.path += fmt.Sprint("?size=", size) }}
}
