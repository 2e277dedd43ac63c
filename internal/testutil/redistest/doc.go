// Package redistest runs real Redis servers for tests: single nodes, Sentinel
// groups and Clusters, and a proxy that injects network faults.
//
// Servers listen on loopback and are killed when their test ends. The executable is
// redis-server on PATH, or the value of WEIR_TEST_REDIS_SERVER, such as another
// version or valkey-server. If it is missing, the test fails; it is never skipped.
//
// Methods that return no error fail the test, so they must be called from the test's
// goroutine.
package redistest
