// Package policy loads Weir's policy file, for the middleware of package httplimit
// and the interceptors of package grpclimit. docs/policy-reference.md describes the file.
package policy

import (
	"errors"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
)

// A Policy is a validated and compiled policy file. It is immutable, and safe for
// concurrent use.
type Policy struct{ handle }

// handle lets the middleware and the interceptors access the compiled policy.
type handle = policy.Handle

// A Problem is one error in a policy file.
type Problem struct {
	// Source is the name of the file.
	Source string `json:"file"`
	// Line starts at 1. It is 0 if the problem has no line.
	Line    int    `json:"line,omitempty"`
	Message string `json:"message"`
}

// String returns the problem as "source:line: message".
func (p Problem) String() string { return yamlfile.Problem(p).String() }

// Problems is the error for an invalid policy file. It lists every problem.
type Problems []Problem

func (p Problems) Error() string {
	problems := make(yamlfile.Problems, len(p))
	for i := range p {
		problems[i] = yamlfile.Problem(p[i])
	}
	return problems.Error()
}

// Load reads a policy file, and expands ${VAR} from the environment. If the file is
// readable but invalid, the error is [Problems].
func Load(path string) (*Policy, error) { return wrapResult(compiler.Load(path)) }

// Parse is Load for a file's content. Lookup files are relative to the directory of name.
func Parse(name string, data []byte) (*Policy, error) { return wrapResult(compiler.Parse(name, data)) }

// CompileLimits returns a policy that applies the limits to each client address.
func CompileLimits(limits ...weir.Limit) (*Policy, error) { return ForLimitsBy("ip", limits...) }

// ForLimitsBy returns a policy that applies the limits to each value of the attribute
// key. That is a built-in attribute, such as "headers.X-API-Key" or "global", or a
// custom name, such as "user", whose value the program supplies.
func ForLimitsBy(key string, limits ...weir.Limit) (*Policy, error) {
	return wrapResult(compiler.CompileLimits(key, limits...))
}

func wrapResult(file *compiler.File, err error) (*Policy, error) {
	if found, ok := errors.AsType[yamlfile.Problems](err); ok {
		problems := make(Problems, len(found))
		for i := range found {
			problems[i] = Problem(found[i])
		}
		return nil, problems
	}
	if err != nil {
		return nil, err
	}
	return &Policy{policy.NewHandle(file.Policy)}, nil
}
