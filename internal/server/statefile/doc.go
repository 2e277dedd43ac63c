// Package statefile persists a node's state across restarts: without Redis, its counters and
// overrides; with Redis, the writes that Redis had not applied at shutdown.
//
// The file is a header and an append-only log of checksummed records in LevelDB's log
// format, whose reader resumes at the next 32 KiB block after corruption. A B-tree such as
// bbolt has no checksums on its pages, so a corrupt page can crash its reader. Changes are
// appended four times a second, and a compaction replaces the file by renaming.
//
// No decision waits for the disk. One process at a time holds the file's flock. A file
// that is not a state file, or has a newer format, is never changed, and a corrupt one is
// renamed. Only metered keys are stored in plaintext, but the file contains its own secret,
// so a reader can test guessed keys and decrypt the overrides.
package statefile
