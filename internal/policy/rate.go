package policy

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
)

const (
	// Unlimited is the keyword for a rate or concurrency without a limit.
	Unlimited = "unlimited"
	// maxDigits is the number of decimal digits that a float64 always preserves.
	maxDigits = 15
)

var rateSyntax = regexp.MustCompile(`^(\S+?)(?: ?/ ?| per )(.+)$`)

// ParseRate parses "100/min", "30 per 3 minutes" or "0" into a limit's Rate and its
// Period or Calendar. An error message is a predicate to append to the quoted text.
func ParseRate(text string) (weir.Limit, error) {
	text = strings.ToLower(strings.Join(strings.Fields(text), " "))
	if text == "0" {
		return weir.Limit{Period: time.Second}, nil
	}
	parts := rateSyntax.FindStringSubmatch(text)
	if parts == nil {
		return weir.Limit{}, errors.New("is not a rate; write a number and a period, such as 100/min, or unlimited")
	}
	if strings.Contains(parts[2], "/") {
		return weir.Limit{}, errors.New("is several rates; write a list such as [10/s, 100/min], or repeat the flag")
	}
	n, err := ParseRateAmount(parts[1])
	if err != nil {
		return weir.Limit{}, err
	}
	limit := weir.Limit{Rate: n}
	limit.Period, limit.Calendar, err = config.ParsePeriod(parts[2])
	if limit.Calendar != 0 {
		limit.Period = 0
	}
	return limit, err
}

// ParseRateAmount parses the numerator of a rate. It rejects a number that a float64
// cannot preserve.
func ParseRateAmount(text string) (float64, error) {
	n, err := yamlfile.ParseNumber(text)
	digits, _, _ := strings.Cut(text, "e")
	digits = strings.Trim(strings.NewReplacer("_", "", ".", "").Replace(digits), "0")
	switch {
	case errors.Is(err, yamlfile.ErrSeparator):
		return 0, err
	case err != nil || n < 0:
		return 0, errors.New("does not start with a number from 0 to 10^12; write one such as 100/min")
	case len(digits) > maxDigits || n == 0 && digits != "":
		return 0, errors.New("has too many digits to be kept exactly; use a whole number and a longer period")
	}
	return n, nil
}

// ParseDuration is [config.ParseDuration].
func ParseDuration(text string) (time.Duration, error) { return config.ParseDuration(text) }

// FormatRate formats the rate of limit in the syntax of [ParseRate].
func FormatRate(limit weir.Limit) string {
	return strconv.FormatFloat(limit.Rate, 'f', -1, 64) + "/" + FormatPeriod(limit)
}

// FormatPeriod formats the period of limit as the denominator of a rate, such as "min" or "3h".
func FormatPeriod(limit weir.Limit) string { return config.FormatPeriod(limit.Period, limit.Calendar) }
