package compiler

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

// compileCount returns nil if n is absent.
func compileCount(n yamlfile.Node) *policy.Count {
	if !n.Present() {
		return nil
	}
	fields := n.Fields("status", "except", "reset_on")
	if len(fields) == 0 {
		n.Errorf("count is empty; add one such as \"status: [401]\"")
	}
	return policy.NewCount(readStatuses(fields["status"]), readStatuses(fields["except"]), readStatuses(fields["reset_on"]))
}

var statusSyntax = regexp.MustCompile(`^[1-5](\d\d|xx)$`)

func readStatuses(n yamlfile.Node) (statuses []int) {
	for _, item := range n.NonEmptyItems() {
		text := strings.ToLower(item.NonEmptyString())
		if !statusSyntax.MatchString(text) {
			item.ReportInvalid("is not a status; write one such as 401, or a class such as 4xx")
		}
		status, _ := strconv.Atoi(strings.TrimSuffix(text, "xx"))
		statuses = append(statuses, status)
	}
	return statuses
}
