package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/weir/weir/internal/config/yamlfile"
)

// printLine prints a formatted line that may contain untrusted text.
func printLine(w io.Writer, format string, args ...any) {
	fmt.Fprintln(w, replaceControlCharacters(fmt.Sprintf(format, args...)))
}

// replaceControlCharacters replaces those other than newline and tab, to prevent terminal
// escape injection.
func replaceControlCharacters(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

func printJSON(report any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}

// printError prints err to standard error. Policy errors get no prefix, so that editors
// can parse their file:line: message format.
func printError(err error) {
	if problems, ok := errors.AsType[yamlfile.Problems](err); ok {
		printLine(os.Stderr, "%v", problems)
		return
	}
	printLine(os.Stderr, "weir: error: %v", err)
}
