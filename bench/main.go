// Bench compares Weir's performance with other rate limiters (peers) and checks it against
// the performance targets. Run it with "make bench"; bench/README.md describes the method.
//
// A suite (targets.go, sweep.go, h2load.go) is a list of scenarios. A scenario runs one workload on
// several implementations. Each implementation starts its servers in a harness and takes
// one sample (measure.go) per round (interleave.go). The report prints the medians. Only
// one implementation is under load at a time, and a run with any error is invalid and
// cannot meet a target. The overload suite (overload.go) needs little CPU time, and so runs
// its implementations concurrently.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"syscall"
	"time"
)

// A suite is a list of scenarios, with the defaults for -rounds and -duration.
type suite struct {
	name           string
	listScenarios  func() []scenario
	roundCount     int
	sampleDuration time.Duration
	// runSuite prints a report, and returns the number of missed targets plus invalid runs.
	runSuite func(context.Context, runConfig, []scenario, io.Writer) int
}

var suites = []suite{
	{"targets", listTargetScenarios, 15, 500 * time.Millisecond, runInterleavedSuite},
	{"width", listSweepScenarios, 1, time.Second, runInterleavedSuite},
	{"http2", listH2loadScenarios, 5, time.Second, runInterleavedSuite},
	{"overload", listOverloadScenarios, 1, 0, runOverloadSuite},
}

// A scenario compares implementations on one workload. Ratios are relative to the first
// implementation. Scenarios whose names are equal up to the first slash share a table in
// the report.
type scenario struct {
	name            string
	workload        workload
	implementations []implementation
	targets         []target
}

// An implementation is a limiter under test, and one row of a table in the report.
type implementation struct {
	name         string
	runBenchmark func(*harness, workload)
	// modifyWorkload, if set, changes the scenario's workload for this implementation only.
	modifyWorkload func(*workload)
	// needsExternalProgram is set if runBenchmark runs a program that only "make bench" installs.
	needsExternalProgram bool
	// runsGateway is set if runBenchmark runs "weir serve", which -baseline compares
	// across binaries.
	runsGateway bool
}

// newVariant returns a copy of impl with name and modifyWorkload replaced.
func (impl implementation) newVariant(name string, modifyWorkload func(*workload)) implementation {
	impl.name, impl.modifyWorkload = name, modifyWorkload
	return impl
}

// addBaseline returns scenarios in which each implementation that runs "weir serve" is
// followed by a copy that runs baselineBinary.
func addBaseline(scenarios []scenario, baselineBinary string) (extended []scenario) {
	for _, sc := range scenarios {
		var implementations []implementation
		for _, impl := range sc.implementations {
			implementations = append(implementations, impl)
			if impl.runsGateway {
				baseline := impl.newVariant(impl.name+" (baseline)", impl.modifyWorkload)
				baseline.runBenchmark = func(h *harness, w workload) {
					h.weirBinary = baselineBinary
					impl.runBenchmark(h, w)
				}
				implementations = append(implementations, baseline)
			}
		}
		sc.implementations = implementations
		extended = append(extended, sc)
	}
	return extended
}

func main() {
	serveIfHelper()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := runCommand(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func runCommand(ctx context.Context, args []string, out io.Writer) error {
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	var (
		suiteName             = flags.String("suite", "all", "targets, width, http2, overload or all")
		scenarioPattern       = flags.String("rows", "", "run only the scenarios that match this `regexp`")
		implementationPattern = flags.String("contenders", "", "run only the implementations that match this `regexp`")
		duration              = flags.Duration("duration", 0, "length of each sample (default 500ms for targets, 1s for width and http2; overload ignores it)")
		roundCount            = flags.Int("rounds", 0, "samples per implementation (default 15 for targets, 1 for width and overload, 5 for http2)")
		profileDirectory      = flags.String("cpuprofile", "", "write a CPU profile of each in-process implementation to this `directory`")
		listOnly              = flags.Bool("list", false, "list the scenarios and exit")
		soakDuration          = flags.Duration("soak", 0, "run the soak test for this duration instead of the suites")
		weirBinary            = flags.String("weir", "../bin/weir", "the weir `binary` to measure")
		baselineBinary        = flags.String("baseline", "", "a second weir `binary`, measured beside -weir in every scenario that runs a gateway")
	)
	_ = flags.Parse(args) // With ExitOnError, Parse never returns an error.
	if flags.NArg() > 0 || *duration < 0 || *roundCount < 0 || *soakDuration < 0 {
		return errors.New("positional arguments are not accepted, and -duration, -rounds and -soak must be >= 0; see -help")
	}
	config := runConfig{weirBinary: *weirBinary, profileDirectory: *profileDirectory, progressOutput: os.Stderr}
	if *soakDuration > 0 {
		return runSoakTest(ctx, config, *soakDuration, out)
	}
	selectedSuites, err := filterSuites(*suiteName, *scenarioPattern, *implementationPattern)
	if err != nil {
		return err
	}
	if *listOnly {
		for _, s := range selectedSuites {
			for _, sc := range s.listScenarios() {
				fmt.Fprintf(out, "%s\t%s\n", s.name, sc.name)
			}
		}
		return nil
	}

	config.pinned = canSetAffinity()
	propagateFileLimit()
	printEnvironment(out, config)
	var failureCount int
	for _, s := range selectedSuites {
		config.roundCount, config.sampleDuration = cmp.Or(*roundCount, s.roundCount), cmp.Or(*duration, s.sampleDuration)
		scenarios := s.listScenarios()
		if *baselineBinary != "" {
			scenarios = addBaseline(scenarios, *baselineBinary)
		}
		fmt.Fprintf(out, "\n## Suite: %s\n\n", s.name)
		failureCount += s.runSuite(ctx, config, scenarios, out)
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
	}
	if failureCount > 0 {
		return fmt.Errorf("%d missed targets or invalid runs", failureCount)
	}
	return nil
}

func runInterleavedSuite(ctx context.Context, config runConfig, scenarios []scenario, out io.Writer) (failureCount int) {
	results := runScenarios(ctx, config, scenarios)
	fmt.Fprintf(out, "Medians of %d × %v. ", config.roundCount, config.sampleDuration)
	fmt.Fprintln(out, "Ratio is the throughput of a scenario's first implementation divided by that of the row, per round.")
	return printReport(out, results)
}

// filterSuites returns the suites that suiteName selects, with only the scenarios and
// implementations that match the two regular expressions.
func filterSuites(suiteName, scenarioPattern, implementationPattern string) ([]suite, error) {
	scenarioRegexp, scenarioErr := regexp.Compile(scenarioPattern)
	implementationRegexp, implementationErr := regexp.Compile(implementationPattern)
	if err := errors.Join(scenarioErr, implementationErr); err != nil {
		return nil, err
	}
	var selectedSuites []suite
	for _, s := range suites {
		var scenarios []scenario
		for _, sc := range s.listScenarios() {
			sc.implementations = slices.DeleteFunc(slices.Clone(sc.implementations), func(impl implementation) bool { return !implementationRegexp.MatchString(impl.name) })
			if scenarioRegexp.MatchString(sc.name) && len(sc.implementations) > 0 {
				scenarios = append(scenarios, sc)
			}
		}
		if len(scenarios) > 0 && (suiteName == "all" || suiteName == s.name) {
			s.listScenarios = func() []scenario { return scenarios }
			selectedSuites = append(selectedSuites, s)
		}
	}
	if len(selectedSuites) == 0 {
		return nil, errors.New("nothing matches -suite, -rows and -contenders; -list prints the suites and scenarios")
	}
	return selectedSuites, nil
}
