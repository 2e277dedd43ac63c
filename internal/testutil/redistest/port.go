package redistest

import (
	"math/rand/v2"
	"net"
	"strconv"
	"testing"
)

const loopback = "127.0.0.1"

// Ports come from below the ephemeral range of Linux and macOS, so that no
// outgoing connection binds a killed server's port before it restarts.
const (
	minPort = 10000
	maxPort = 22000
)

// clusterBusOffset is the cluster bus port minus the client port. It is not
// configurable in Redis 6.2.
const clusterBusOffset = 10000

// reservePort returns a free TCP port whose cluster bus port is free too.
// It binds the UDP ports of the same numbers until the test ends, as a lock
// that excludes reservePort in other test binaries.
func reservePort(tb testing.TB) int {
	tb.Helper()
	var err error
	for range 100 {
		port := minPort + rand.IntN(maxPort-minPort)
		if err = lockPort(tb, port); err != nil {
			continue
		}
		if err = lockPort(tb, port+clusterBusOffset); err == nil {
			return port
		}
	}
	tb.Fatalf("redistest: no free port: %v", err)
	return 0
}

func lockPort(tb testing.TB, port int) error {
	lock, err := net.ListenPacket("udp", formatLoopbackAddr(port))
	if err != nil {
		return err
	}
	tb.Cleanup(func() { lock.Close() })
	probe, err := net.Listen("tcp", formatLoopbackAddr(port))
	if err != nil {
		return err
	}
	return probe.Close()
}

func formatLoopbackAddr(port int) string {
	return net.JoinHostPort(loopback, strconv.Itoa(port))
}
