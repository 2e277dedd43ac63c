package main

import (
	"os"
	"slices"
	"time"

	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/server/admin"
)

// keyArgs holds the arguments of the commands that modify one key.
type keyArgs struct {
	Limit string   `arg:"" help:"The limit's name."`
	Key   []string `arg:"" optional:"" help:"The key's parts in order, or digest:… as top shows it. Use ip:ADDRESS for a part that is missing from requests."`
	mutationFlags
}

func (c *keyArgs) buildKeyRequest() admin.KeyRequest {
	return admin.KeyRequest{Limit: c.Limit, Key: c.Key, Reason: c.Reason}
}

type resetCommand struct{ keyArgs }

func (c *resetCommand) Run() error {
	return c.callAndPrint("/v1/reset", c.buildKeyRequest(), func(r admin.ResetResponse) {
		printLine(os.Stdout, "%s: reset the usage and any ban of %s", r.Limit, r.Key.Text)
	})
}

type overrideCommand struct {
	Set   overrideSetCommand   `cmd:"" help:"Temporarily override a limit for one key."`
	List  overrideListCommand  `cmd:"" help:"List the active overrides and modes."`
	Clear overrideClearCommand `cmd:"" help:"Remove an override before it expires."`
}

type overrideSetCommand struct {
	keyArgs
	Rate       []string `sep:"none" placeholder:"200/min" help:"Replaces the limit's rate of the same period. Repeatable. 0 blocks, and unlimited exempts."`
	Capacity   int64    `placeholder:"N" help:"Bucket capacity."`
	Concurrent *int64   `placeholder:"N" help:"Maximum concurrent requests."`
	Duration   string   `name:"for" required:"" placeholder:"1h" help:"Duration of the override."`
}

func (c *overrideSetCommand) Run() error {
	request := admin.OverrideRequest{KeyRequest: c.buildKeyRequest(), Rates: c.Rate, Capacity: c.Capacity, Concurrent: c.Concurrent, Duration: c.Duration}
	return c.callAndPrint("/v1/overrides", request, printOverrideRecord)
}

type overrideClearCommand struct{ keyArgs }

func (c *overrideClearCommand) Run() error {
	return c.callAndPrint("/v1/overrides/clear", c.buildKeyRequest(), printOverrideRecord)
}

type overrideListCommand struct{ adminFlags }

func (c *overrideListCommand) Run() error {
	return c.callAndPrint("/v1/overrides", nil, func(list admin.OverrideList) {
		var rows [][]any
		for _, record := range slices.Concat(list.Modes, list.Overrides) {
			setting := record.Setting()
			if record.InactiveReason != "" {
				setting += " (inactive: " + record.InactiveReason + ")"
			}
			rows = append(rows, []any{record.Limit, formatOverrideKey(record.Record), setting, formatOverrideExpiry(record.Record), record.Reason})
		}
		printTable("LIMIT KEY SETTING UNTIL REASON", rows)
	})
}

type modeCommand struct {
	Limit    string `arg:"" help:"The limit's name."`
	Mode     string `arg:"" help:"enforce, shadow, off, or clear to restore the mode in the policy file."`
	Duration string `name:"for" placeholder:"1h" help:"Duration of the mode; by default, until it is cleared."`
	mutationFlags
}

func (c *modeCommand) Run() error {
	return c.callAndPrint("/v1/mode", admin.ModeRequest{Limit: c.Limit, Mode: c.Mode, Duration: c.Duration, Reason: c.Reason}, printOverrideRecord)
}

func printOverrideRecord(record overrides.Record) {
	if record.Cleared {
		printLine(os.Stdout, "%s: restored the policy file's setting for %s", record.Limit, formatOverrideKey(record))
	} else {
		printLine(os.Stdout, "%s: %s for %s, until %s", record.Limit, record.Setting(), formatOverrideKey(record), formatOverrideExpiry(record))
	}
}

func formatOverrideKey(record overrides.Record) string {
	if record.Key == nil {
		return "every key"
	}
	return record.Key.Text
}

func formatOverrideExpiry(record overrides.Record) string {
	if record.ExpiresAt.IsZero() {
		return "cleared"
	}
	return record.ExpiresAt.Local().Format(time.RFC3339)
}
