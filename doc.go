// Package weir is an exact rate limiter.
//
// An in-memory limiter needs no server:
//
//	lim, err := weir.New(weir.TokenBucket(100, time.Minute))
//	d, err := lim.Allow(ctx, userID) // d.Allowed, d.Remaining, d.RetryAfter
//
// With [WithStore] and package redisstore, any number of processes share the
// same limits, and in total admit as many requests as a single process would.
//
// A refusal is a [Decision], not an error. Errors are for invalid arguments, a cancelled
// or expired context, and store failures that the [FailurePolicy] does not handle.
//
// [Limiter.Allow] applies all of a limiter's limits to one key. [Limiter.Decide] is
// the general form: it takes checks on any limits and keys, and charges all or none.
package weir
