package topk

// keyLength is the length in bytes of a key, which is a base64-encoded digest.
const keyLength = 22

type digest [keyLength]byte

type entry struct {
	key           digest
	weight        int32
	count         uint64 // occurrences in the current window
	previousCount uint64 // occurrences in the previous window
	text          string
}

func (e *entry) totalCount() uint64 { return e.count + e.previousCount }

// An entrySet holds entries in a slice, so that inserting a key does not allocate once
// the set has reached its capacity. The zero value is an empty set.
type entrySet struct {
	entries    []entry
	indexByKey map[digest]int32
}

// findEntry returns the entry of key, or nil if there is none.
func (s *entrySet) findEntry(key *digest) *entry {
	if i, ok := s.indexByKey[*key]; ok {
		return &s.entries[i]
	}
	return nil
}

// addEntry appends an entry for key, which must not be in the set.
func (s *entrySet) addEntry(key *digest) *entry {
	if s.indexByKey == nil {
		s.indexByKey = make(map[digest]int32)
	}
	s.indexByKey[*key] = int32(len(s.entries))
	s.entries = append(s.entries, entry{key: *key})
	return &s.entries[len(s.entries)-1]
}

// replaceEntries makes entries the content of the set. It rebuilds the index instead of
// deleting keys one by one, since most keys occur once and are evicted together.
func (s *entrySet) replaceEntries(entries []entry) {
	s.entries = entries
	if s.indexByKey == nil && len(entries) > 0 {
		s.indexByKey = make(map[digest]int32, len(entries))
	}
	clear(s.indexByKey)
	for i := range entries {
		s.indexByKey[entries[i].key] = int32(i)
	}
}
