// Package overrides defines an operator's runtime changes to a policy, either one
// key's rate or one limit's mode, and replicates them between nodes.
//
// A [Syncer] polls the key-value store in the background, so no decision waits for
// replication. For each key or limit, the [Record] with the highest revision wins.
// Overrides stay active, and expire on time, while the store is unavailable. The
// engine imports this package, so this package must not import the engine.
package overrides
