package replay

import (
	"fmt"
	"maps"
	"net/textproto"
	"slices"
	"strings"

	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// listRequiredFields returns the optional log fields that l reads, sorted.
func listRequiredFields(l *policy.Limit) (fields []string) {
	for _, source := range l.OfflineSources() {
		switch family, _, _ := strings.Cut(source, "."); family {
		case "ip", "method", "path", "route", "params":
		case "query":
			fields = append(fields, family)
		case "cookies":
			fields = append(fields, "headers.Cookie")
		default:
			fields = append(fields, source)
		}
	}
	if l.Count != nil {
		fields = append(fields, "status")
	}
	slices.Sort(fields)
	return slices.Compact(fields)
}

// resolveFields returns the optional log fields that the policies read. It also
// validates the names in o.Log.Mapping and canonicalizes its header names.
func (o *Options) resolveFields() (fields []string, err error) {
	limits := o.Policy.Limits
	if o.Compare != nil {
		limits = slices.Concat(limits, o.Compare.Limits)
	}
	for _, l := range limits {
		if findStaticSkipReason(l) == "" {
			fields = append(fields, listRequiredFields(l)...)
		}
	}
	slices.Sort(fields)
	fields = slices.Compact(fields)

	knownFields, mapping := slices.Concat(accesslog.StandardFields, filterExtraFields(fields)), make(map[string]string)
	for _, name := range slices.Sorted(maps.Keys(o.Log.Mapping)) {
		key := o.Log.Mapping[name]
		header, isHeader := strings.CutPrefix(name, "headers.")
		claim, isClaim := strings.CutPrefix(name, "jwt.")
		switch {
		case isHeader:
			name = "headers." + textproto.CanonicalMIMEHeaderKey(header)
		case isClaim && strings.Contains(claim, "."):
			return nil, fmt.Errorf("--field %s: only a top-level JWT claim can be mapped", name)
		case !isClaim && !slices.Contains(knownFields, name):
			return nil, fmt.Errorf("--field %s: unknown field; use headers.NAME, jwt.CLAIM or one of %s", name, strings.Join(knownFields, ", "))
		}
		mapping[name] = key
	}
	o.Log.Mapping = mapping
	return fields, nil
}

// filterExtraFields returns fields without [accesslog.StandardFields].
func filterExtraFields(fields []string) []string {
	return slices.DeleteFunc(slices.Clone(fields), func(name string) bool { return slices.Contains(accesslog.StandardFields, name) })
}

// detectMissingFields records which of fields the log lacks. It must run before any
// decision: a limit with a missing field would refuse the wrong requests, which
// changes what the other limits are charged.
func (r *replayer) detectMissingFields(fields []string) error {
	filesByField, fileCount, err := r.log.FindMissingFields(fields)
	for _, name := range fields {
		if files := filesByField[name]; len(files) == fileCount {
			r.missingFields[name] = true
		} else if len(files) > 0 {
			r.report.addWarning("No line has %s in %d of the %d files, such as %s. Their requests were replayed without it.", name, len(files), fileCount, files[0])
		}
	}
	return err
}

// findSkipReason returns the reason why l cannot be evaluated on this log, or "".
func (r *replayer) findSkipReason(l *policy.Limit) string {
	if reason := findStaticSkipReason(l); reason != "" {
		return reason
	}
	if missing := slices.DeleteFunc(listRequiredFields(l), func(name string) bool { return !r.missingFields[name] }); len(missing) > 0 {
		return "no line of the log has " + strings.Join(missing, " or ")
	}
	return ""
}

func findStaticSkipReason(l *policy.Limit) string {
	switch {
	case l.Mode == policy.Off:
		return "the limit is off"
	case l.NeedsBody():
		return "the limit reads the request body, which is not logged"
	case l.SettlesCost():
		return "the limit reads its cost from the response, which is not logged"
	case l.IsAdaptive():
		return "the limit adapts to the backend's latency, which a replay does not simulate"
	case l.Queue != nil:
		return "the limit has a queue, which a replay does not simulate"
	case l.LimitsConcurrency():
		return "the limit counts requests in flight, which a replay does not track"
	}
	return ""
}

// filterEvaluableLimits returns a copy of p without the limits that have a skip reason.
func (r *replayer) filterEvaluableLimits(p *policy.Policy) *policy.Policy {
	return p.NewVariant(func(l *policy.Limit) *policy.Limit {
		if r.findSkipReason(l) != "" {
			return nil
		}
		return l
	})
}
