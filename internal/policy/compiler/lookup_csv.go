package compiler

import (
	"encoding/csv"
	"errors"
	"iter"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy/record"
)

var (
	// separatorLine is the line with which Excel declares a file's delimiter.
	separatorLine = regexp.MustCompile(`^(?i)"?sep=[,;\t|]"?\n`)
	quotedCell    = regexp.MustCompile(`"[^"]*"`)
	// formattedNumber matches a spreadsheet's display of a number, such as 1,000, 1.000 or 0,5.
	formattedNumber = regexp.MustCompile(`^([1-9]\d{0,2}([,' \x{a0}\x{202f}]\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3})*\.\d\d0(,\d+)?|\d+,\d+)(/\w+)?$`)
)

// readCSV adds the rows of a CSV file with a header row to t. A row may be the first by
// mistake, so a problem quotes no cell. Problems are recorded with file.
func (c *compiler) readCSV(t *lookupTable, file *yamlfile.File, data []byte) {
	var (
		header, paths []string
		headerNode    yamlfile.Node
		warnedColumns = make(map[int]bool)
	)
	for line, cells := range iterateCSVRows(file, data) {
		key := file.NewScalar(line, cells[0])
		switch {
		case header == nil:
			header, headerNode = cells[:countUsedCells(cells)], key
			if paths = t.readCSVHeader(header, key); key.HasError() {
				return
			}
			continue
		case len(cells) < len(header) || countUsedCells(cells) > len(header):
			key.Errorf("the row has %d cells, and the header on line %d has %d; quote a cell that contains the delimiter", len(cells), headerNode.Line(), len(header))
			continue
		case slices.Equal(cells[:len(header)], header): // files were concatenated
			continue
		case cells[0] == "":
			key.Errorf("the first cell, which is the key, is empty; fill it in, or remove the row")
			continue
		}
		var builder record.Builder
		for column := 1; column < len(header); column++ {
			switch cell := cells[column]; {
			case warnedColumns[column]:
			case cell == header[column]:
				warnedColumns[column] = true
				c.addWarningf(headerNode, "the first row is the header, but its column %d has the same value as line %d; if it is data, add a header row", column+1, line)
			case formattedNumber.MatchString(cell):
				warnedColumns[column] = true
				c.addWarningf(key, "column %d has a number with a separator, which is not a valid rate or amount; write 1000 for a thousand, and 0.5 for a half", column+1)
			}
			builder.AddField(paths[column], cells[column])
		}
		if t.hasRecords {
			c.addLookupEntry(t, key, buildRecord(&builder, key))
		} else {
			c.addLookupEntry(t, key, cells[1])
		}
	}
	if header == nil && len(file.Problems()) == 0 {
		file.NewScalar(0, "").Errorf("the file is empty; it needs at least a header row, such as key,plan")
	}
}

// readCSVHeader returns the field path of each column. Problems are recorded with n.
func (t *lookupTable) readCSVHeader(header []string, n yamlfile.Node) (paths []string) {
	if len(header) < 2 {
		n.Errorf("the header has one column; it needs a key and a value, separated by a comma, semicolon or tab, with no title above it")
	}
	t.hasRecords, t.hasText = len(header) > 2, len(header) == 2
	for column, name := range header {
		path := record.JoinPath(name)
		if earlier := slices.Index(paths, path); earlier >= 0 && name != "" {
			n.Errorf("columns %d and %d of the header have the same name; rename one", earlier+1, column+1)
		} else if name == "" {
			n.Errorf("column %d of the header has no name; name it, or remove the column", column+1)
		}
		if paths = append(paths, path); column > 0 {
			t.fieldPaths[path] = true
		}
	}
	return paths
}

// countUsedCells returns the number of cells, excluding empty ones at the end.
func countUsedCells(cells []string) int {
	for len(cells) > 0 && cells[len(cells)-1] == "" {
		cells = cells[:len(cells)-1]
	}
	return len(cells)
}

// iterateCSVRows yields the line number and trimmed cells of each row that is not blank.
// It stops at the first syntax error, which it records with file.
func iterateCSVRows(file *yamlfile.File, data []byte) iter.Seq2[int, []string] {
	return func(yield func(int, []string) bool) {
		if len(data) > maxLookupBytes {
			file.NewScalar(0, "").Errorf("the file is larger than %d MiB", maxLookupBytes>>20)
			return
		}
		data, _, _ = transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data) // invalid input becomes U+FFFD
		text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(data))
		if offset := strings.IndexAny(text, "\ufffd\x00"); offset >= 0 {
			file.NewScalar(1+strings.Count(text[:offset], "\n"), "").Errorf("the line is not UTF-8 text; save the file as CSV UTF-8")
			return
		}
		delimiter := detectDelimiter(text)
		reader := csv.NewReader(strings.NewReader(separatorLine.ReplaceAllString(text, "\n")))
		reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = delimiter, -1, delimiter != '\t'
		for {
			cells, err := reader.Read()
			if parseErr, ok := errors.AsType[*csv.ParseError](err); ok {
				file.NewScalar(parseErr.StartLine, "").Errorf("not valid CSV: %v; put the cell in double quotes, and double each quote inside it", parseErr.Err)
			}
			if err != nil {
				return
			}
			for i := range cells {
				cells[i] = strings.TrimSpace(cells[i])
			}
			if line, _ := reader.FieldPos(0); countUsedCells(cells) > 0 && !yield(line, cells) {
				return
			}
		}
	}
}

// detectDelimiter returns the most frequent delimiter outside quotes in the first line that is not blank.
func detectDelimiter(text string) rune {
	firstLine, _, _ := strings.Cut(strings.TrimLeft(text, " \n"), "\n")
	if !separatorLine.MatchString(text) {
		firstLine = quotedCell.ReplaceAllString(firstLine, "")
	}
	return slices.MaxFunc([]rune{',', ';', '\t', '|'}, func(a, b rune) int {
		return strings.Count(firstLine, string(a)) - strings.Count(firstLine, string(b))
	})
}
