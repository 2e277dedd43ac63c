// Package simulation tests usage accounting under faults. Several engines share one
// store through connections that fail at random, on a virtual clock, and the stored usage
// is compared with an independent model. A run is determined by its seed.
//
// For a longer run: go test ./test/simulation -v -operations 1000000
package simulation
