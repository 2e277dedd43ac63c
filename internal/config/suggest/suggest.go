// Package suggest proposes a correction for a misspelled name, for error messages.
package suggest

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

// FormatHint returns a suggested fix for word, which is not in choices.
func FormatHint(word string, choices []string) string {
	if closest := FindClosest(word, choices); closest != "" {
		return fmt.Sprintf("did you mean %q?", closest)
	}
	return "use one of " + QuoteUnprintable(strings.Join(choices[:min(len(choices), 30)], ", "))
}

// FindClosest returns the choice that word is likely to be a misspelling of, or "".
func FindClosest(word string, choices []string) (closestChoice string) {
	if len(word) > 80 {
		return ""
	}
	word = strings.ToLower(word)
	sortLetters := func(text string) []rune { return slices.Sorted(slices.Values([]rune(text))) }
	maxDistance := max(len(word)/3, 1)
	for _, choice := range choices {
		lower := strings.ToLower(choice)
		distance := levenshtein.ComputeDistance(word, lower)
		if distance == 2 && slices.Equal(sortLetters(word), sortLetters(lower)) { // a transposition counts as one edit
			distance = 1
		}
		if distance <= maxDistance {
			closestChoice, maxDistance = choice, distance-1
		}
	}
	return closestChoice
}

// QuoteUnprintable quotes text if it has characters that a terminal would interpret.
func QuoteUnprintable(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}
