package redisstore

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/redis/rueidis"

	"github.com/weir/weir/store"
)

var (
	errOverloaded = wrapNotApplied(store.ErrOverloaded)
	errCrossSlot  = wrapNotApplied(store.ErrCrossSlot)
)

// transientErrors are the replies with which a correctly configured Redis temporarily
// rejects commands. Each occurs before a script runs or at its first write. Some
// versions embed them in a longer message.
var transientErrors = []string{
	"LOADING ", "BUSY ", "MASTERDOWN ", "CLUSTERDOWN ", "TRYAGAIN ", "READONLY ", "NOREPLICAS ", "MISCONF ",
	"max number of clients",
}

func isTransient(err error) bool {
	return isErrorReply(err) && errorContainsAny(err, transientErrors...)
}

// isOutOfMemory reports whether Redis rejected a script's first write because of maxmemory.
func isOutOfMemory(err error) bool {
	return isErrorReply(err) && errorContainsAny(err, "OOM command not allowed")
}

func isCrossSlot(err error) bool { return isErrorReply(err) && errorContainsAny(err, "CROSSSLOT") }

func isAuthError(err error) bool {
	return isErrorReply(err) && errorContainsAny(err, "WRONGPASS", "AUTH")
}

// isScriptError reports whether err was raised by a running script. Every version names
// the script in such an error.
func isScriptError(err error) bool { return isErrorReply(err) && errorContainsAny(err, "script") }

// isRejectedBeforeScript reports whether Redis refused the connection or the command.
func isRejectedBeforeScript(err error) bool {
	return isErrorReply(err) && !isScriptError(err) && (isAuthError(err) || isCrossSlot(err) || errorContainsAny(err, "NOPERM ", "MOVED "))
}

func errorContainsAny(err error, substrings ...string) bool {
	return slices.ContainsFunc(substrings, func(substring string) bool { return strings.Contains(err.Error(), substring) })
}

func isNetworkOp(err error, op string) bool {
	opErr, ok := errors.AsType[*net.OpError](err)
	return ok && opErr.Op == op
}

func isErrorReply(err error) bool {
	_, ok := errors.AsType[*rueidis.RedisError](err)
	return ok
}

func isTryAgain(err error) bool {
	reply, ok := errors.AsType[*rueidis.RedisError](err)
	return ok && reply.IsTryAgain()
}

// classifyError adds store.ErrNotApplied to err if the call cannot have changed any key,
// and store.ErrFull if that is for lack of memory.
func classifyError(err error) error {
	switch {
	case err == nil:
		return nil
	case isOutOfMemory(err):
		return wrapNotApplied(fmt.Errorf("%w: %w", store.ErrFull, err))
	case isNetworkOp(err, "dial"), errors.Is(err, rueidis.ErrNoSlot), errors.Is(err, errPasswordUnavailable), isTransient(err), isRejectedBeforeScript(err):
		return wrapNotApplied(err)
	}
	return err
}

// notAppliedError wraps both its cause and store.ErrNotApplied.
type notAppliedError struct{ error }

func (e notAppliedError) Unwrap() []error { return []error{e.error, store.ErrNotApplied} }

func wrapNotApplied(cause error) error { return notAppliedError{cause} }
