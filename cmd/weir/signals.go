package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
)

// newSignalContext returns a context that is cancelled by the first SIGINT or SIGTERM. A
// second signal exits the process with status 1.
func newSignalContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		<-signals
		cancel()
		<-signals
		printError(errors.New("stopped by a second signal, without waiting for requests in flight"))
		os.Exit(1)
	}()
	return ctx
}
