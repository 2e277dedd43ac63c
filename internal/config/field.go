package config

import (
	"net/netip"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
)

// This file reads the value types that are shared by server settings and limits.
// Each function records an invalid value as a problem of the node's file.

// RequireField returns fields[name]. If it is absent, RequireField records a problem
// with parent that suggests example as the value.
func RequireField(parent yamlfile.Node, fields yamlfile.Fields, name, example string) yamlfile.Node {
	if !fields[name].Present() {
		parent.Errorf("%s is missing; add one such as \"%s: %s\"", name, name, example)
	}
	return fields[name]
}

// ReadFilePath returns the path at n, resolved against baseDirectory. A path that was
// set by a flag remains relative to the working directory.
func ReadFilePath(n yamlfile.Node, baseDirectory string) string {
	path := n.NonEmptyString()
	if path == "" || filepath.IsAbs(path) || n.IsSet() {
		return path
	}
	return filepath.Join(baseDirectory, path)
}

// ReadDuration returns the duration at n, or fallback if it is absent, invalid or
// outside [minimum, maximum].
func ReadDuration(n yamlfile.Node, minimum, maximum, fallback time.Duration) time.Duration {
	duration, err := ParseDuration(n.NonEmptyString())
	switch {
	case err != nil:
		n.ReportInvalid("%v", err)
	case duration < minimum || duration > maximum:
		n.ReportInvalid("is out of range; use %s to %s", FormatDuration(minimum), FormatDuration(maximum))
	default:
		return duration
	}
	return fallback
}

// ReadFailurePolicy returns the "on_failure" value at n, or 0 if it is absent.
func ReadFailurePolicy(n yamlfile.Node) weir.FailurePolicy {
	if !n.Present() {
		return 0
	}
	return weir.FailLocal + weir.FailurePolicy(n.ChoiceIndex("local", "open", "closed"))
}

// IsPort reports whether text is a decimal number from 0 to 65535.
func IsPort(text string) bool {
	_, err := strconv.ParseUint(text, 10, 16)
	return err == nil
}

// ReadNetworks returns the addresses and CIDR ranges in items. An item may list
// several, separated by commas or spaces.
func ReadNetworks(items []yamlfile.Node) (prefixes []netip.Prefix) {
	for _, n := range items {
		for text := range strings.FieldsFuncSeq(n.Text(), func(r rune) bool { return r == ',' || r == ' ' }) {
			prefix, err := netip.ParsePrefix(text)
			if address, addressErr := netip.ParseAddr(text); addressErr == nil {
				prefix, err = address.Prefix(address.BitLen())
			}
			if err != nil {
				n.ReportInvalid("is not an address or a range such as 10.0.0.0/8")
			}
			const mappedBits = 96
			if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
				prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
			}
			prefixes = append(prefixes, prefix.Masked())
		}
	}
	return prefixes
}

var (
	sizeSyntax = regexp.MustCompile(`^(\d{1,10}) ?(|b|kb|kib|mb|mib|gb|gib)$`)
	sizeUnits  = map[string]int64{"": 1, "b": 1, "kb": 1e3, "kib": 1 << 10, "mb": 1e6, "mib": 1 << 20, "gb": 1e9, "gib": 1 << 30}
)

// ReadByteSize returns the size at n, from 1 B to 1 GiB, or fallback if it is absent or invalid.
func ReadByteSize(n yamlfile.Node, fallback int64) int64 {
	if parts := sizeSyntax.FindStringSubmatch(strings.ToLower(n.NonEmptyString())); parts != nil {
		if number, _ := strconv.ParseInt(parts[1], 10, 64); number >= 1 && number <= 1<<30/sizeUnits[parts[2]] {
			return number * sizeUnits[parts[2]]
		}
	}
	n.ReportInvalid("is not a size from 1B to 1GiB, such as 64MiB")
	return fallback
}
