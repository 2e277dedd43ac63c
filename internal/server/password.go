package server

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxPasswordFileSize = 64 << 10

// readPasswordFile returns the text of the file at path, without a byte order mark or
// trailing line breaks.
func readPasswordFile(path string) (string, error) {
	// A pipe would block, and could not be read again for the next connection.
	if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > maxPasswordFileSize) {
		return "", fmt.Errorf("store.password_file %s must be a regular file of at most %d bytes", path, maxPasswordFileSize)
	}
	data, err := os.ReadFile(path)
	if err == nil {
		data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	}
	if err != nil {
		return "", fmt.Errorf("cannot read store.password_file: %w", err)
	}
	password := strings.TrimRight(string(data), "\r\n")
	if password == "" {
		return "", fmt.Errorf("store.password_file %s is empty", path)
	}
	return password, nil
}
