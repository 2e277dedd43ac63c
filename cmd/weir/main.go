// Weir is a distributed rate limiter. docs/operations.md describes its commands.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/alecthomas/kong"
)

// commands is the root of the command-line grammar. Each command has a Run method.
type commands struct {
	Demo   demoCommand   `cmd:"" help:"Run a demo with a sample backend and generated traffic."`
	Serve  serveCommand  `cmd:"" help:"Limit requests, and forward the allowed ones."`
	Check  checkCommand  `cmd:"" help:"Validate a policy file, describe its limits and run its tests."`
	Replay replayCommand `cmd:"" help:"Replay access logs against a policy, and report the clients that it would refuse."`

	Status   statusCommand   `cmd:"" group:"On running nodes:" help:"Show the nodes, their policies and the store's health."`
	Top      topCommand      `cmd:"" group:"On running nodes:" help:"Show the keys with the most requests, refusals or shed requests."`
	Usage    usageCommand    `cmd:"" group:"On running nodes:" help:"Show or export the usage of a metered limit."`
	Explain  explainCommand  `cmd:"" group:"On running nodes:" help:"Show the decision for a request and its reasons, without consuming quota."`
	Reset    resetCommand    `cmd:"" group:"On running nodes:" help:"Reset a key's usage, and remove its ban."`
	Override overrideCommand `cmd:"" group:"On running nodes:" help:"Temporarily override a limit for one key."`
	Mode     modeCommand     `cmd:"" group:"On running nodes:" help:"Set a limit's mode to enforce, shadow or off."`

	Version    versionCommand    `cmd:"" help:"Print the version."`
	Completion completionCommand `cmd:"" help:"Print the completion script for bash, zsh or fish."`
	Complete   completeCommand   `cmd:"" hidden:"" help:"Print completion candidates, for the completion scripts."`
}

func main() {
	parser := kong.Must(new(commands),
		kong.Name("weir"),
		kong.Description("An exact rate limiter, for one process or many nodes."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
	)
	cli, err := parser.Parse(normalizeArgs(os.Args[1:]))
	parser.FatalIfErrorf(addHelpHint(err))
	enableGCTuning()
	if err := cli.Run(); err != nil {
		printError(err)
		os.Exit(1)
	}
}

// normalizeArgs maps an empty command line and "help" to --help, and --version to the
// version command.
func normalizeArgs(args []string) []string {
	switch {
	case len(args) == 0:
		return []string{"--help"}
	case args[0] == "help":
		return append(args[1:], "--help")
	case args[0] == "--version":
		return append([]string{"version"}, args[1:]...)
	}
	return args
}

// addHelpHint appends the --help invocation of the selected command to a parse error.
func addHelpHint(err error) error {
	parseErr, ok := errors.AsType[*kong.ParseError](err)
	if !ok {
		return err
	}
	command := cmp.Or(parseErr.Context.Selected(), parseErr.Context.Model.Node)
	return fmt.Errorf("%w (see %s --help)", err, command.FullPath())
}
