package policy

import "slices"

// Count selects, by response status, the requests whose charge is not refunded.
type Count struct {
	included, excluded, resetOn statusList
}

// NewCount returns a Count. Each list has status codes, or the first digit for a
// class (4 for 4xx). If included is nil, every status that is not excluded is counted.
func NewCount(included, excluded, resetOn []int) *Count { return &Count{included, excluded, resetOn} }

// CountsStatus reports whether a response with status is charged.
func (c *Count) CountsStatus(status int) bool {
	return (c.included == nil || c.included.containsStatus(status)) && !c.excluded.containsStatus(status)
}

// ResetsOnStatus reports whether a response with status resets the key's usage.
func (c *Count) ResetsOnStatus(status int) bool { return c.resetOn.containsStatus(status) }

type statusList []int

func (s statusList) containsStatus(status int) bool {
	return slices.Contains(s, status) || slices.Contains(s, status/100)
}
