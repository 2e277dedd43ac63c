package main

import (
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/redisstore"
)

// helperEnvVar, if set to "NAME ADDRESS [REDIS-URL]", makes this program run a helper
// server instead of the benchmark. A separate process can be pinned to a core and has its
// own CPU time counters.
const helperEnvVar = "BENCH_HELPER"

// helperServers maps a helper's name to its server. The limiter argument is nil if the
// helper has no Redis URL.
var helperServers = map[string]func(net.Listener, *weir.Limiter) error{
	"upstream":       serveUpstream,
	"https-upstream": serveHTTPSUpstream,
	"grpc-upstream":  serveGRPCUpstream,
	"accounts":       serveAccounts,
	"check":          serveBareCheck,
	"rls":            serveBareRLS,

	"failsafe":             serveFailsafe,
	"failsafe-prioritized": servePrioritizedFailsafe,
	"gradient2":            serveGradient2,
	"vegas":                serveVegas,
}

type helperProcess struct {
	*serverProcess
	addr string
}

func (h *harness) startHelper(cpus cpuList, name, redisURL string, extraEnv ...string) helperProcess {
	executable, err := os.Executable()
	h.requireNoError(err)
	addr := h.findFreeAddrs(1)[0]
	// With this GOGC, a small heap grows by 48 MiB between collections, as Weir's does.
	env := []string{helperEnvVar + "=" + name + " " + addr + " " + redisURL, "GOGC=1200"}
	return helperProcess{h.startServer(h.newCommand(cpus, append(env, extraEnv...), executable), addr), addr}
}

// serveIfHelper runs the helper server that helperEnvVar names and then exits. It returns
// if the variable is unset.
func serveIfHelper() {
	if fields := strings.Fields(os.Getenv(helperEnvVar)); len(fields) > 0 {
		fmt.Fprintln(os.Stderr, serveHelper(fields[0], fields[1], fields[2:]))
		os.Exit(1)
	}
}

func serveHelper(name, addr string, redisURL []string) error {
	var lim *weir.Limiter
	if len(redisURL) > 0 {
		store, err := redisstore.New(redisURL[0], redisstore.Options{Timeout: waitTimeout})
		if err != nil {
			return err
		}
		defer store.Close()
		if lim, err = weir.New(weir.WithStore(store), weir.WithFailurePolicy(weir.FailClosed), weir.TokenBucket(1000, limitPeriod)); err != nil {
			return err
		}
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	return helperServers[name](l, lim)
}
