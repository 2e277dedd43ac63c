package compiler

import (
	"encoding/json"
	"net/http"
	"net/textproto"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
)

var placeholderSyntax = regexp.MustCompile(`\{\{\s*\w+\s*\}\}`)

func compileOnExceeded(spec *policy.LimitSpec, n yamlfile.Node) {
	fields := n.Fields("status_code", "response_body", "headers", "ban", "delay")
	spec.Refusal.Status = int(fields["status_code"].Int(200, 599, int64(spec.Refusal.Status)))
	spec.Refusal.Body, spec.Refusal.HasBody = compileTemplate(fields["response_body"]), fields["response_body"].Present()
	spec.Refusal.JSON = json.Valid([]byte(placeholderSyntax.ReplaceAllString(spec.Refusal.Body, "1"))) && strings.ContainsAny(spec.Refusal.Body, `"[`)
	if slices.Contains([]int{http.StatusNoContent, http.StatusResetContent, http.StatusNotModified}, spec.Refusal.Status) {
		fields["status_code"].ReportInvalid("cannot have a body; use one such as 429")
	}
	for _, entry := range fields["headers"].Entries() {
		header := httpheader.Field{Name: textproto.CanonicalMIMEHeaderKey(entry.Name), Value: strings.TrimSpace(compileTemplate(entry.Value))}
		if !policy.IsHTTPToken(header.Name) || slices.Contains([]string{"Content-Length", "Transfer-Encoding", "Connection"}, header.Name) {
			entry.Key.ReportInvalid("is not a header that a refusal can set; remove it")
		}
		if strings.ContainsFunc(header.Value, func(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f }) {
			entry.Value.Errorf("a header's value must be one line of text")
		}
		spec.Refusal.Headers = append(spec.Refusal.Headers, header)
	}
	spec.MaxDelay = config.ReadDuration(fields["delay"], time.Millisecond, time.Hour, 0)
	spec.BanDuration = config.ReadDuration(fields["ban"], time.Millisecond, config.Year, 0)
}

func compileTemplate(n yamlfile.Node) string {
	if n.IsMap() {
		n.Errorf("expected text, found a map; put it in single quotes")
	}
	return placeholderSyntax.ReplaceAllStringFunc(n.Text(), func(placeholder string) string {
		name := strings.Trim(placeholder, "{} \t")
		if validNames := []string{"retry_after", "limit"}; !slices.Contains(validNames, name) {
			n.Errorf("unknown placeholder {{%s}}; %s", name, suggest.FormatHint(name, validNames))
		}
		return "{{" + name + "}}"
	})
}
