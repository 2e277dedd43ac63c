package config

import (
	"net/url"
	"regexp"
	"strings"

	"github.com/weir/weir/internal/config/yamlfile"
)

var (
	originSyntax = regexp.MustCompile(`^[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[1-9][0-9]*)?$`)
	defaultPorts = map[string]string{"http": ":80", "https": ":443"}
)

// ReadCORSOrigins returns the origins of the "cors" section n, as browsers send them:
// in lower case, and without a default port.
func ReadCORSOrigins(n yamlfile.Node) (origins []string) {
	for _, item := range RequireField(n, n.Fields("origins"), "origins", "[https://app.example.com]").NonEmptyItems() {
		origin := strings.ToLower(strings.TrimSpace(item.NonEmptyString()))
		parsed, err := url.Parse(origin)
		switch {
		case strings.Contains(origin, "*"), origin == "null":
			item.ReportInvalid("would allow credentials from sites that you have not named; list each origin (any origin can read a refusal without credentials)")
		case err != nil, !originSyntax.MatchString(origin), parsed.Port() != "" && !IsPort(parsed.Port()):
			item.ReportInvalid("is not an origin; write scheme://host or scheme://host:port in ASCII, without a path or a trailing slash")
		default:
			origins = append(origins, strings.TrimSuffix(origin, defaultPorts[parsed.Scheme]))
		}
	}
	return origins
}
