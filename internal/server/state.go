package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/limiter/distributed"
	"github.com/weir/weir/internal/server/statefile"
	"github.com/weir/weir/redisstore"
)

// This file connects a node to its state file. Without Redis the file holds the whole store.
// With Redis it holds only the writes that Redis had not applied at shutdown.

const (
	// finalFlushTimeout is how long a stopping node waits for Redis to apply the write-back buffer.
	finalFlushTimeout = time.Second
	// maxSaveDuration is the time allowed for saving the state after the drain.
	maxSaveDuration = 10 * time.Second
)

func (s *Server) getMaxShutdownDuration() time.Duration {
	return s.startupFile.Proxy.ShutdownDelay + s.startupFile.Proxy.DrainTimeout + maxSaveDuration
}

// findStatePath returns the path of the node's state file, or "" if it has none.
func (s *Server) findStatePath() (string, error) {
	file := s.startupFile
	if file.Store.File != "" || file.Store.DisableFile || s.opts.FindStateDirectory == nil {
		return file.Store.File, nil
	}
	address := cmp.Or(file.Listeners.Decision, file.Listeners.RLS)
	if file.HasUpstream() {
		address = file.Listeners.Proxy
	}
	name := formatStateFileName(address)
	if name == "" {
		return "", nil
	}
	directory, err := s.opts.FindStateDirectory()
	if err != nil {
		return "", err
	}
	return filepath.Join(directory, name), nil
}

// formatStateFileName returns the name of the default file for a listen address, or ""
// if the address has no fixed port.
func formatStateFileName(address string) string {
	host, portText, _ := net.SplitHostPort(address)
	port, _ := strconv.Atoi(portText)
	switch {
	case port == 0:
		return ""
	case host == "" || net.ParseIP(host).IsUnspecified():
		return fmt.Sprintf("%d.state", port)
	}
	return fmt.Sprintf("%s_%d.state", url.QueryEscape(host), port)
}

// handleStateError returns err if the policy names the state file, and otherwise logs it.
func (s *Server) handleStateError(err error) error {
	switch {
	case err == nil:
	case s.startupFile.Store.File != "":
		return fmt.Errorf("cannot use the state file: %w; choose another with --state-file, or disable it with --state-file off", err)
	default:
		s.log.Warn("cannot use the default state file, so a restart will lose this node's state; set --state-file to a path, or to off", "error", err.Error())
	}
	return nil
}

// openStateFile sets s.stateFile, if the node has a state file that it can use.
func (s *Server) openStateFile() error {
	path, err := s.findStatePath()
	if path != "" {
		s.stateFile, err = statefile.Open(path, statefile.Options{MaxKeys: s.startupFile.Store.MaxKeys, Log: s.log})
	}
	return s.handleStateError(err)
}

// formatStoreID identifies the Redis keyspace. It omits credentials, which may be rotated.
func (s *Server) formatStoreID() string {
	settings := s.startupFile.Store
	address := settings.URL
	if u, err := url.Parse(address); err == nil {
		query := u.Query()
		maps.DeleteFunc(query, func(name string, _ []string) bool { return strings.HasPrefix(name, "sentinel_") })
		u.User, u.RawQuery = nil, query.Encode()
		address = u.String()
	}
	return address + " " + cmp.Or(settings.Prefix, redisstore.DefaultPrefix)
}

// importSavedWrites moves the writes that an earlier process saved from the state file
// to the write-back buffer.
func (s *Server) importSavedWrites() error {
	path, _ := s.findStatePath() // on an error path is "", and no process has saved writes
	if s.redis == nil || path == "" {
		return nil
	}
	if s.startupFile.Store.File != "" {
		if err := statefile.CheckWritable(path); err != nil {
			return s.handleStateError(err)
		}
	}
	writes, err := statefile.ConsumeWrites(path, s.formatStoreID(), s.log)
	if len(writes) > 0 {
		limiter.Unwrap(s.limiter).Distributed().Import(writes)
		s.log.Info("restored the writes that were saved for Redis", "file", path, "writes", len(writes))
	}
	if err != nil {
		return s.handleStateError(err)
	}
	readings, err := statefile.ConsumeReadings(path, s.formatStoreID(), s.log)
	s.notifier.Import(readings) // after the writes, which the readings' totals must include
	return s.handleStateError(err)
}

// pollSavedWrites imports the writes of a previous process that was still draining when this
// node started. It returns after the maximum shutdown duration, or when ctx is done.
func (s *Server) pollSavedWrites(ctx context.Context) {
	path, _ := s.findStatePath()
	if s.redis == nil || path == "" {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, s.getMaxShutdownDuration())
	defer cancel()
	var lastSnapshot fileSnapshot
	for ticks := time.Tick(500 * time.Millisecond); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		if snapshot := takeSnapshot([]string{path}); !snapshot.Equal(lastSnapshot) {
			lastSnapshot = snapshot
			if err := s.importSavedWrites(); err != nil {
				s.log.Warn("cannot restore the writes that were saved for Redis", "error", err.Error())
			}
		}
	}
}

// saveBufferedWrites sends the write-back buffer and the notifier's queue to the store, and saves
// what Redis has not applied to the state file.
func (s *Server) saveBufferedWrites() {
	ctx, cancel := context.WithTimeout(context.Background(), finalFlushTimeout)
	defer cancel()
	isFlushed := s.redis == nil || s.limiter.Flush(ctx) == nil
	readings := s.notifier.Flush(ctx)
	var writes []distributed.SavedWrite
	if !isFlushed {
		writes = limiter.Unwrap(s.limiter).Distributed().Export()
	}
	if s.redis == nil || len(writes)+len(readings) == 0 {
		return
	}
	path, err := s.findStatePath()
	if path == "" && err == nil {
		err = errors.New("the node has no state file")
	}
	if err == nil && len(writes) > 0 {
		err = statefile.SaveWrites(path, s.formatStoreID(), writes, s.log)
	}
	if err == nil && len(readings) > 0 {
		err = statefile.SaveReadings(path, s.formatStoreID(), readings, s.log)
	}
	writeCount := len(writes) + len(readings)
	if err != nil {
		s.log.Warn("cannot save the writes that Redis has not applied; they are lost", "writes", writeCount, "error", err.Error())
		return
	}
	s.log.Info("saved the writes that Redis has not applied, for the next start", "file", path, "writes", writeCount)
}
