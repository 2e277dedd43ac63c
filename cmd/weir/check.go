package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/offline/policytest"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/redisstore"
)

type checkCommand struct {
	File string `arg:"" help:"Policy file."`
	JSON bool   `help:"Print the report as JSON."`
}

type checkReport struct {
	OK   bool   `json:"ok"`
	Hash string `json:"hash,omitempty"`
	// Problems lists the load errors or, if the file loads, the failed test expectations.
	Problems yamlfile.Problems   `json:"problems"`
	Warnings yamlfile.Problems   `json:"warnings"`
	Limits   []limitDescription  `json:"limits"`
	Tests    []policytest.Report `json:"tests"`
	// Services and RequestHeaders describe each lookup_url and each request header.
	Services       []string `json:"services,omitempty"`
	RequestHeaders []string `json:"request_headers,omitempty"`
}

type limitDescription struct {
	Name        string   `json:"name"`
	Description []string `json:"description"`
}

func (c *checkCommand) Run() error {
	report := checkFile(c.File)
	if !c.JSON {
		report.printText(c.File)
	} else if err := printJSON(report); err != nil {
		return err
	}
	if !report.OK {
		return report.Problems
	}
	return nil
}

func checkFile(file string) *checkReport {
	// Non-nil slices encode as [] instead of null.
	r := &checkReport{Problems: yamlfile.Problems{}, Warnings: yamlfile.Problems{}, Limits: []limitDescription{}, Tests: []policytest.Report{}}
	p, err := compiler.Load(file, compiler.WithStoreCheck(redisstore.CheckURL))
	var envoyConfig *envoy.Config
	if err == nil {
		envoyConfig, err = envoy.Load(p.Envoy)
	}
	if err != nil {
		if pathErr, ok := errors.AsType[*os.PathError](err); ok && p == nil {
			err = pathErr.Err
		}
		if !errors.As(err, &r.Problems) {
			r.Problems = yamlfile.Problems{{Source: file, Message: err.Error()}}
		}
		return r
	}
	r.Warnings = append(r.Warnings, server.CollectWarnings(p, envoyConfig)...)
	for _, limit := range p.Limits {
		r.Limits = append(r.Limits, limitDescription{limit.Name, limit.Describe()})
	}
	r.Services, r.RequestHeaders = p.DescribeServices(), p.DescribeRequestHeaders()
	r.Tests = append(r.Tests, policytest.Run(p)...)
	for _, test := range r.Tests {
		for _, failure := range test.Failures {
			r.Problems = append(r.Problems, yamlfile.Problem{Source: file, Line: failure.Line, Message: fmt.Sprintf("test %q: %s", test.Name, failure.Message)})
		}
	}
	r.OK, r.Hash = len(r.Problems) == 0, p.Hash
	return r
}

func (r *checkReport) printText(file string) {
	for _, limit := range r.Limits {
		printDescription(limit.Name, limit.Description)
	}
	printDescription("Lookup services", r.Services)
	printDescription("Request headers", r.RequestHeaders)
	for _, test := range r.Tests {
		result := "pass"
		if len(test.Failures) > 0 {
			result = "FAIL"
		}
		printLine(os.Stdout, "%s  %s", result, test.Name)
	}
	for _, warning := range r.Warnings {
		warning.Message = "warning: " + warning.Message
		printLine(os.Stderr, "%s", warning)
	}
	if r.OK {
		printLine(os.Stdout, "%s is valid: %s, %s, %s", file, formatPlural(len(r.Limits), "limit"), formatPlural(len(r.Tests), "test"), formatPlural(len(r.Warnings), "warning"))
	}
}

// printDescription prints nothing if lines is empty.
func printDescription(title string, lines []string) {
	if len(lines) == 0 {
		return
	}
	printLine(os.Stdout, "%s", title)
	for _, line := range lines {
		printLine(os.Stdout, "  %s", line)
	}
	fmt.Println()
}

func formatPlural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
