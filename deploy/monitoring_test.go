package deploy

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"go.yaml.in/yaml/v4"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
)

func TestGrafanaQueriesUseExistingMetrics(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Title   string
			Targets []struct{ Expr, LegendFormat string }
		}
		Templating struct {
			List []struct{ Name, Type, Query string }
		}
	}
	decodeFile(t, "grafana.json", func(data []byte) error { return json.Unmarshal(data, &dashboard) })
	if len(dashboard.Panels) == 0 {
		t.Fatal("grafana.json has no panels")
	}
	metrics := scrapeMetrics(t)
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			if err := metrics.validateQuery(target.Expr, findCaptures(`{{(\w+)}}`, target.LegendFormat)); err != nil {
				t.Errorf("%s: %v", panel.Title, err)
			}
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type != "query" {
			continue
		}
		selector, label, _ := strings.Cut(strings.TrimPrefix(variable.Query, "label_values("), ", ")
		if err := metrics.validateQuery(selector, []string{strings.TrimSuffix(label, ")")}); err != nil {
			t.Errorf("$%s: %v", variable.Name, err)
		}
	}
}

func TestAlertsUseExistingMetrics(t *testing.T) {
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert, Expr string
				Annotations map[string]string
			}
		}
	}
	decodeFile(t, "alerts.yaml", func(data []byte) error { return yaml.Unmarshal(data, &file) })
	if len(file.Groups) != 1 || len(file.Groups[0].Rules) == 0 {
		t.Fatal("expected exactly one non-empty rule group in alerts.yaml")
	}
	metrics := scrapeMetrics(t)
	for _, rule := range file.Groups[0].Rules {
		if err := metrics.validateQuery(rule.Expr, findCaptures(`\$labels\.(\w+)`, fmt.Sprint(rule.Annotations))); err != nil {
			t.Errorf("%s: %v", rule.Alert, err)
		}
	}
}

func TestValidateQueryRejectsUnknownNames(t *testing.T) {
	metrics := scrapeMetrics(t)
	for query, expected := range map[string]string{
		`sum(rate(weir_request_total[5m]))`:            "no metric weir_request_total",
		`weir_store_degraded_bucket > 0`:               "no metric weir_store_degraded_bucket",
		`weir_requests_total{limit="api"}`:             "no label limit",
		`sum by (job, cause) (weir_requests_total)`:    "no label cause",
		`weir_requests_total{outcome=~"refused|gone"}`: `never has outcome="gone"`,
	} {
		if err := metrics.validateQuery(query, nil); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: error = %v, expected %s", query, err, expected)
		}
	}
}

// A metricSet maps a metric name and a label name to the values of that label.
type metricSet map[string]map[string][]string

var (
	groupingPattern = regexp.MustCompile(`\b(?:by|on|without|ignoring) \(([^)]*)\)`)
	// selectorPattern matches a name followed by optional matchers and a range, or by
	// "(" if the name is a function.
	selectorPattern = regexp.MustCompile(`\b([a-z_]\w*)(\(|{[^}]*})?(?:\[[^]]*])?`)
	matcherPattern  = regexp.MustCompile(`(\w+)(?:=~?|![=~])"([^"]*)"`)
	keywords        = []string{"and", "or", "unless", "sum", "count", "max"}
)

// validateQuery returns an error for the first unknown metric, label or label value in
// query, or for the first of displayedLabels that no metric in query has.
func (metrics metricSet) validateQuery(query string, displayedLabels []string) error {
	var metricNames []string
	for _, s := range selectorPattern.FindAllStringSubmatch(groupingPattern.ReplaceAllString(query, ""), -1) {
		name, matchers := s[1], s[2]
		if matchers == "(" || slices.Contains(keywords, name) {
			continue
		}
		if metrics[name] == nil {
			return fmt.Errorf("there is no metric %s", name)
		}
		metricNames = append(metricNames, name)
		for _, m := range matcherPattern.FindAllStringSubmatch(matchers, -1) {
			if err := metrics.validateMatcher(name, m[1], m[2]); err != nil {
				return err
			}
		}
	}
	if metricNames == nil {
		return fmt.Errorf("%q names no metric", query)
	}
	groupingLabels := findCaptures(`(\w+)`, strings.Join(findCaptures(groupingPattern.String(), query), " "))
	for _, label := range slices.Concat(groupingLabels, displayedLabels) {
		if !slices.ContainsFunc(metricNames, func(name string) bool { return metrics[name][label] != nil }) {
			return fmt.Errorf("%s has no label %s", metricNames, label)
		}
	}
	return nil
}

func (metrics metricSet) validateMatcher(name, label, values string) error {
	if metrics[name][label] == nil {
		return fmt.Errorf("%s has no label %s", name, label)
	}
	for value := range strings.SplitSeq(values, "|") {
		if value != "$"+label && !slices.Contains(metrics[name][label], value) {
			return fmt.Errorf("%s never has %s=%q", name, label, value)
		}
	}
	return nil
}

// scrapeMetrics starts a node and returns its metrics, with the target labels and the
// "up" metric that Prometheus adds.
func scrapeMetrics(t *testing.T) metricSet {
	const policyText = `{upstream: "http://127.0.0.1:1", listen: "127.0.0.1:0", admin_listen: "127.0.0.1:0", limits: {api: {rate: 1/s}, backend: {key: global, concurrent: adaptive}}}`
	node, err := server.New(server.Options{
		Load: func() (*compiler.File, error) { return compiler.Parse("policy", []byte(policyText)) },
		Log:  testutil.DiscardLogger, Version: "v1",
	})
	requireNoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error)
	go func() { stopped <- node.Run(ctx) }()
	defer func() { stop(); requireNoError(t, <-stopped) }()

	response, err := http.Get("http://" + node.Addr(server.Admin) + "/metrics")
	requireNoError(t, err)
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(response.Body)
	requireNoError(t, err)

	newTargetLabels := func() map[string][]string { return map[string][]string{"job": {}, "instance": {}} }
	metrics := metricSet{"up": newTargetLabels()}
	for _, family := range families {
		samples, err := expfmt.ExtractSamples(new(expfmt.DecodeOptions), family)
		requireNoError(t, err)
		for _, sample := range samples {
			name := string(sample.Metric[model.MetricNameLabel])
			if metrics[name] == nil {
				metrics[name] = newTargetLabels()
			}
			for label, value := range sample.Metric {
				metrics[name][string(label)] = append(metrics[name][string(label)], string(value))
			}
		}
	}
	return metrics
}

func findCaptures(pattern, text string) (captures []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		captures = append(captures, match[1])
	}
	return captures
}

func decodeFile(t *testing.T, name string, decode func([]byte) error) {
	t.Helper()
	data, err := os.ReadFile(name)
	requireNoError(t, cmp.Or(err, decode(data)))
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
