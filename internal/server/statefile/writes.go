package statefile

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"syscall"

	"github.com/weir/weir/internal/control/webhook"
	"github.com/weir/weir/internal/limiter/distributed"
)

const (
	maxWritesPerRecord   = 128
	ignoredWritesMessage = "ignored the writes in the state file, which were saved for another store URL or prefix"
)

// encodeWritesPrefix returns the start of each record of kind for storeID.
func encodeWritesPrefix(kind recordKind, storeID string) []byte {
	digest := sha256.Sum256([]byte(storeID))
	return append([]byte{byte(kind)}, digest[:]...)
}

// SaveWrites adds writes for the store that storeID identifies to the file at path, which
// it creates if necessary.
func SaveWrites(path, storeID string, writes []distributed.SavedWrite, logger *slog.Logger) error {
	return saveItems(path, writesRecord, storeID, writes, logger)
}

// SaveReadings is SaveWrites for the readings that are not yet in the store's webhook outbox.
func SaveReadings(path, storeID string, readings []webhook.Reading, logger *slog.Logger) error {
	return saveItems(path, readingsRecord, storeID, readings, logger)
}

func saveItems[T any](path string, kind recordKind, storeID string, writes []T, logger *slog.Logger) error {
	var records [][]byte
	log, wasCorrupt, err := loadLog(path, logger, func(record []byte) error {
		records = append(records, bytes.Clone(record))
		return nil
	})
	if err != nil {
		return err
	}
	defer log.file.Close()
	if !wasCorrupt {
		records = nil // the log still contains the existing records
	}
	for chunk := range slices.Chunk(writes, maxWritesPerRecord) {
		payload, err := json.Marshal(chunk)
		if err != nil {
			return err
		}
		records = append(records, append(encodeWritesPrefix(kind, storeID), payload...))
	}
	if err := log.appendRecords(records); err != nil {
		return err
	}
	defer log.syncDirectory()
	return log.file.Sync()
}

// ConsumeWrites removes the saved writes from the file at path, and then returns those for
// storeID, so that no write is returned twice. It deletes the file if it contains no other
// records.
func ConsumeWrites(path, storeID string, logger *slog.Logger) ([]distributed.SavedWrite, error) {
	return consumeItems[distributed.SavedWrite](path, writesRecord, storeID, logger)
}

// ConsumeReadings is ConsumeWrites for the results of SaveReadings.
func ConsumeReadings(path, storeID string, logger *slog.Logger) ([]webhook.Reading, error) {
	return consumeItems[webhook.Reading](path, readingsRecord, storeID, logger)
}

func consumeItems[T any](path string, kind recordKind, storeID string, logger *slog.Logger) ([]T, error) {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return nil, nil
	}
	var (
		prefix                = encodeWritesPrefix(kind, storeID)
		writes                []T
		otherRecords          [][]byte // the other kind, and records from a run without Redis
		hasWrites, hasIgnored bool
	)
	log, wasCorrupt, err := loadLog(path, logger, func(record []byte) error {
		if recordKind(record[0]) != kind {
			otherRecords = append(otherRecords, bytes.Clone(record))
			return nil
		}
		payload, isForStore := bytes.CutPrefix(record, prefix)
		if hasWrites = true; !isForStore {
			hasIgnored = true
			return nil
		}
		var chunk []T
		if json.Unmarshal(payload, &chunk) != nil {
			return errMalformedRecord
		}
		writes = append(writes, chunk...)
		return nil
	})
	if err != nil {
		return nil, err
	}
	defer func() { _ = log.file.Close() }()
	switch {
	case len(otherRecords) == 0:
		err = os.Remove(log.path)
	case hasWrites || wasCorrupt:
		err = log.rewriteRecords(otherRecords)
	}
	if err != nil {
		return nil, err
	}
	log.syncDirectory()
	if hasIgnored {
		logger.Warn(ignoredWritesMessage, "file", path)
	}
	return writes, nil
}

// rewriteRecords replaces the log's contents with records, atomically.
func (l *recordLog) rewriteRecords(records [][]byte) error {
	next, err := l.createReplacement()
	if err != nil {
		return err
	}
	var previous *os.File
	if err = errors.Join(next.appendRecords(records), next.file.Sync()); err == nil {
		previous, err = l.replaceWith(next)
	}
	if err != nil {
		return errors.Join(err, next.removeFile())
	}
	_ = previous.Close()
	return nil
}
