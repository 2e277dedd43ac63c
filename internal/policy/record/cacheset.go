package record

import "log/slog"

// A CacheSet has a cache for each service of one policy. A nil set has none.
type CacheSet struct{ caches []*Cache }

// NewCacheSet returns the caches for services. A service that has the same name and URL
// in previous keeps its cache, so a reload neither calls it again nor, if it is failing,
// loses its records.
func NewCacheSet(services []*Service, previous *CacheSet, log *slog.Logger) *CacheSet {
	if len(services) == 0 {
		return nil
	}
	set := new(CacheSet)
	for _, service := range services {
		cache := previous.findCache(service)
		if cache == nil {
			cache = newCache(log)
		}
		cache.service.Store(service)
		set.caches = append(set.caches, cache)
	}
	return set
}

func (s *CacheSet) findCache(service *Service) *Cache {
	if s == nil {
		return nil
	}
	for _, cache := range s.caches {
		if current := cache.service.Load(); current.Name == service.Name && current.URL == service.URL {
			return cache
		}
	}
	return nil
}

// GetCache returns the cache of the service at index in the argument of [NewCacheSet].
func (s *CacheSet) GetCache(index int) *Cache { return s.caches[index] }

// ListStats returns the statistics of each cache.
func (s *CacheSet) ListStats() (stats []Stats) {
	if s == nil {
		return nil
	}
	for _, cache := range s.caches {
		stats = append(stats, cache.readStats())
	}
	return stats
}
