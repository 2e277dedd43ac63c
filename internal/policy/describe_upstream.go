package policy

import (
	"fmt"
	"slices"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
)

// DescribeServices returns an English description of each attribute that has a
// lookup_url. It omits the URL, which may contain a secret.
func (p *Policy) DescribeServices() (lines []string) {
	getName := func(a *Attribute) string { return a.name }
	for _, r := range p.records {
		service := r.presence.lookup.service
		if service == nil {
			continue
		}
		fallback := "it is absent, or the answer is 503 if a limit that reads it fails closed"
		if r.onFailure == weir.FailClosed {
			fallback = "the answer is 503"
		} else if r.onFailure != 0 {
			fallback = "it is absent"
		}
		lines = append(lines,
			fmt.Sprintf("%s is the service's record for %s, cached for %s.", service.Name, joinFormatted(r.from, " or ", getName), config.FormatDuration(service.TTL)),
			fmt.Sprintf("While the service fails, the last record is used. With none, %s.", fallback))
		if len(r.fields) > 0 {
			lines = append(lines, "The policy reads "+joinFormatted(r.fields, ", ", getName)+".")
		}
	}
	return lines
}

// DescribeRequestHeaders returns an English description of each entry of "request_headers".
// It omits the literal text of values, which may be a secret.
func (p *Policy) DescribeRequestHeaders() (lines []string) {
	for _, header := range p.requestHeaders {
		lines = append(lines, header.describeAction()+".")
	}
	for _, route := range p.routes {
		for _, header := range route.requestHeaders[len(route.requestHeaders)-route.ownHeaderCount:] {
			lines = append(lines, header.describeAction()+" on the route "+route.Pattern+".")
		}
	}
	return lines
}

func (h RequestHeader) describeAction() string {
	attributeParts := slices.DeleteFunc(slices.Clone(h.Parts), func(part TemplatePart) bool { return part.Attribute == nil })
	switch {
	case len(h.Parts) == 0:
		return "Removes " + h.Name
	case len(attributeParts) == 0:
		return "Sets " + h.Name + " to a fixed value"
	}
	return "Sets " + h.Name + " from " + joinFormatted(attributeParts, " and ", func(part TemplatePart) string { return part.Attribute.name })
}
