// Package integration tests a whole node behind real proxies, with the configurations
// from the documentation. It has only tests.
package integration
