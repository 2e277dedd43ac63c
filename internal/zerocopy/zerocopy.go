// Package zerocopy converts bytes to a string without copying them.
package zerocopy

import "unsafe"

// String returns a string that aliases b. It is valid only until b is modified.
func String(b []byte) string { return unsafe.String(unsafe.SliceData(b), len(b)) }
