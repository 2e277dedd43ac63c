package kvstore

// A Handle is embedded in a public store. It has no exported methods, so only Weir's
// own packages, through [Unwrap], can reach the Store in it.
type Handle struct{ store Store }

// NewHandle returns a handle to store.
func NewHandle(store Store) Handle { return Handle{store} }

func (h Handle) unwrap() Store { return h.store }

// Unwrap returns the Store of a value that embeds a [Handle].
func Unwrap(public interface{ unwrap() Store }) Store { return public.unwrap() }

// FromBackend returns the tables of a limiter's store: the store itself if it
// implements [Store], or that of its [Handle]. It returns nil if the store has neither.
func FromBackend(backend any) Store {
	switch backend := backend.(type) {
	case Store:
		return backend
	case interface{ unwrap() Store }:
		return backend.unwrap()
	}
	return nil
}
