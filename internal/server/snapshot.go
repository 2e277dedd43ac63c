package server

import (
	"maps"
	"os"
)

// A fileSnapshot holds file metadata by path.
//
// Files are polled because resolving each path again detects changes that file system
// notifications miss: a swapped symlink in any path component, a replaced directory,
// or a write on a network or virtual mount.
type fileSnapshot map[string]os.FileInfo

// takeSnapshot omits missing paths, and non-regular files such as pipes, which cannot
// be read twice.
func takeSnapshot(paths []string) fileSnapshot {
	s := make(fileSnapshot)
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			s[path] = info
		}
	}
	return s
}

// Equal reports whether s and other have the same paths, with the same file identity,
// size and modification time.
func (s fileSnapshot) Equal(other fileSnapshot) bool {
	return maps.EqualFunc(s, other, func(a, b os.FileInfo) bool {
		return os.SameFile(a, b) && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
	})
}
