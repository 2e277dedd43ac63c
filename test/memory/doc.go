// Package memory measures the peak memory of a weir process under the most
// memory-intensive loads. Its test needs Linux, and runs only with the flag -weir; see `make memory`.
package memory
