// Package replay runs access logs through the engine, with the logged timestamps as
// the clock, and reports the decisions that a policy would have made. It uses only
// memory stores and makes no network calls. A limit that requires data absent from
// the log is reported as not evaluated.
package replay

import (
	"fmt"
	"sync"

	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// Options configure [Run].
type Options struct {
	Policy *policy.Policy
	// Compare, if not nil, is a second policy to compare with Policy.
	Compare *policy.Policy
	// CompareAlgorithms evaluates each limit under all four algorithms.
	CompareAlgorithms bool
	// SuggestPercent, if not 0, requests the lowest rates at which that percentage
	// of clients is never refused.
	SuggestPercent float64
	// TopN is the maximum number of clients in each list of the report.
	TopN int
	// Log configures the log reader. Run sets its ExtraFields and MultiPass.
	Log accesslog.Options
}

// A replayer holds the state of one call to [Run].
type replayer struct {
	Options
	log *accesslog.Log
	// missingFields is the set of required fields that no line of the log has.
	missingFields map[string]bool
	report        Report
}

// Run replays the logs at the paths in files and returns the report.
func Run(files []string, opts Options) (*Report, error) {
	fields, err := opts.resolveFields()
	if err != nil {
		return nil, err
	}
	opts.Log.ExtraFields, opts.Log.MultiPass = filterExtraFields(fields), len(fields) > 0 || opts.SuggestPercent > 0
	log, err := accesslog.Open(files, opts.Log)
	if err != nil {
		return nil, err
	}
	defer log.Close()

	r := &replayer{Options: opts, log: log, missingFields: make(map[string]bool)}
	if err := r.detectMissingFields(fields); err != nil {
		return nil, err
	}
	if err := r.replayPolicies(); err != nil {
		return nil, err
	}
	if (opts.CompareAlgorithms || opts.SuggestPercent > 0) && len(r.listRatedLimits()) == 0 {
		r.report.addWarning("No evaluated limit has a rate, so there are no algorithm comparisons or rate suggestions.")
	}
	if opts.SuggestPercent > 0 {
		for _, l := range r.listRatedLimits() {
			s, err := r.suggestRate(l)
			if err != nil {
				return nil, fmt.Errorf("suggesting a rate for %s: %w", l.Name, err)
			}
			r.report.Suggestions = append(r.report.Suggestions, s)
		}
	}
	return &r.report, nil
}

// replayPolicies computes the results that require a single pass over the log: the
// outcome of each policy and the algorithm comparisons.
func (r *replayer) replayPolicies() (err error) {
	primary := r.newRun(r.filterEvaluableLimits(r.Policy))
	runs, observers := []*engineRun{primary}, []func(){}

	var policyComparer *policyComparer
	if r.Compare != nil {
		policyComparer = newPolicyComparer(primary, r.newRun(r.filterEvaluableLimits(r.Compare)))
		runs, observers = append(runs, policyComparer.candidateRun), append(observers, policyComparer.compareDecisions)
	}
	var algorithmComparers []*algorithmComparer
	if r.CompareAlgorithms {
		for _, l := range r.listRatedLimits() {
			c := r.newAlgorithmComparer(l)
			algorithmComparers, runs, observers = append(algorithmComparers, c), append(runs, c.listRuns()...), append(observers, c.compareDecisions)
		}
	}
	if r.report.Stats, err = r.replayLog(runs, observers...); err != nil {
		return err
	}

	r.report.summarizeLog(primary, r.Log.Horizon)
	r.report.Outcome = r.buildOutcome(r.Policy, primary)
	if policyComparer != nil {
		r.report.Comparison = policyComparer.buildComparison(r.buildOutcome(r.Compare, policyComparer.candidateRun), r.TopN)
	}
	for _, c := range algorithmComparers {
		r.report.Algorithms = append(r.report.Algorithms, c.buildComparison())
	}
	return nil
}

// replayLog makes one pass over the log. All runs finish a page of entries before
// the observers are called, so that an observer can compare their decisions by index.
func (r *replayer) replayLog(runs []*engineRun, observers ...func()) (accesslog.Stats, error) {
	for _, run := range runs {
		defer run.aggregator.worker.Wait()
	}
	return r.log.Read(func(entries []accesslog.Entry) {
		var wg sync.WaitGroup
		for _, run := range runs[1:] {
			wg.Go(func() { run.decideEntries(entries) })
		}
		runs[0].decideEntries(entries)
		wg.Wait()
		for _, observe := range observers {
			observe()
		}
	})
}

// listRatedLimits returns the limits of r.Policy that can be evaluated and have a rate.
func (r *replayer) listRatedLimits() (limits []*policy.Limit) {
	for _, l := range r.Policy.Limits {
		if r.findSkipReason(l) == "" && len(l.ListRates()) > 0 {
			limits = append(limits, l)
		}
	}
	return limits
}

// newIsolatedRun returns a run whose only limit is variant, which replaces the limit
// of r.Policy that has the same index.
func (r *replayer) newIsolatedRun(variant *policy.Limit) *engineRun {
	return r.newRun(r.Policy.NewVariant(func(l *policy.Limit) *policy.Limit {
		if l.Index == variant.Index {
			return variant
		}
		return nil
	}))
}
