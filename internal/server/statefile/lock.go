package statefile

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

const (
	// lockTimeout is the maximum wait for a lock owner that has not called AnnounceClose. An
	// owner that has just received a signal needs time to call it, or to exit.
	lockTimeout      = time.Second
	lockPollInterval = 20 * time.Millisecond
)

// lockFile opens or creates the file at path, and locks it until it is closed. The
// result's name has no symbolic link, so that a rename replaces the file and not a link.
func lockFile(path string, log *slog.Logger) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	deadline, hasLogged := time.Now().Add(lockTimeout), false
	for ; ; time.Sleep(lockPollInterval) {
		file, err := openRegularFile(path)
		if err != nil {
			return nil, err
		}
		err = tryLock(file)
		if err == nil && isAtPath(file, path) { // the previous owner may have replaced the file before unlocking it
			return file, nil
		}
		h, _ := readHeader(file)
		_ = file.Close()
		if err != nil && !errors.Is(err, syscall.EWOULDBLOCK) {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		if closeDeadline := time.UnixMilli(h.closeDeadline); err != nil && !hasLogged && closeDeadline.After(deadline) {
			log.Info("waiting for the process that holds the state file lock to finish shutting down", "file", path)
			deadline, hasLogged = time.Now().Add(time.Until(closeDeadline)), true
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("%s is in use by another process", path)
		}
	}
}

func openRegularFile(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	} else if errors.Is(err, fs.ErrNotExist) { // EvalSymlinks needs the target of a link to exist
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		_ = file.Close()
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
}

func tryLock(file *os.File) error {
	return syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
}

// isAtPath reports whether path refers to file.
func isAtPath(file *os.File, path string) bool {
	fileInfo, fileErr := file.Stat()
	pathInfo, pathErr := os.Stat(path)
	return fileErr == nil && pathErr == nil && os.SameFile(fileInfo, pathInfo)
}

// CheckWritable returns an error if a state file cannot be created at path. It creates
// the directory, and leaves no file.
func CheckWritable(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	probe, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".probe-")
	if err != nil {
		return err
	}
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}
