package main

import (
	"fmt"
	"strings"

	"github.com/weir/weir"
)

var algorithms = []weir.Algorithm{
	weir.AlgorithmTokenBucket, weir.AlgorithmFixedWindow, weir.AlgorithmSlidingWindowCounter, weir.AlgorithmSlidingWindowLog,
}

// listSweepScenarios returns the parameter sweep (-suite width), which finds slow cases
// that the targets do not cover. It has every combination of front end, store and
// algorithm, followed by scenarios that each vary one parameter of the base workload.
func listSweepScenarios() (scenarios []scenario) {
	addScenario := func(name string, modifyWorkload func(*workload), implementations ...implementation) {
		w := workload{store: storeRedis, keyCount: 5000, callerCount: 64}
		modifyWorkload(&w)
		scenarios = append(scenarios, scenario{name: name, workload: w, implementations: implementations})
	}
	// An in-process limiter on the memory store does no I/O, so it gets one caller per thread.
	setStore := func(w *workload, store storeKind, inProcess bool) {
		if w.store = store; inProcess && store == storeMemory {
			w.callerCount = 2
		}
	}
	stores := []storeKind{storeMemory, storeRedis}

	for _, frontEnd := range []struct {
		name      string
		inProcess bool
		implementation
	}{
		{"library", true, weirLibrary},
		{"middleware", true, weirMiddleware},
		{"http1", false, weirProxy},
		{"http2", false, weirHTTP2},
		{"tls", false, weirTLS},
		{"check", false, weirCheck},
		{"forward-auth", false, weirForwardAuth},
		{"rls", false, weirRLS},
	} {
		for _, store := range stores {
			for _, algorithm := range algorithms {
				addScenario(fmt.Sprintf("%s/%s/%v", frontEnd.name, store, algorithm), func(w *workload) {
					setStore(w, store, frontEnd.inProcess)
					w.algorithm = algorithm
				}, frontEnd.implementation)
			}
		}
	}

	for _, algorithm := range algorithms {
		addScenario(fmt.Sprint("replay/", algorithm), func(w *workload) { w.algorithm, w.logLineCount = algorithm, 500_000 }, weirReplay)
	}

	for _, f := range []struct {
		name string
		feature
	}{
		{"plain", feature{}}, {"several-limits", multiLimitFeature}, {"jwt", jwtFeature},
		{"body-field", bodyFieldFeature}, {"settling", settlementFeature}, {"concurrency", concurrencyFeature},
	} {
		addScenario("feature/"+f.name, func(w *workload) { w.feature = f.feature }, weirProxy)
	}
	addScenario("feature/large-body-field", func(w *workload) { w.keyCount, w.callerCount, w.feature = 16, 16, largeBodyFieldFeature }, weirProxy)
	addScenario("feature/rls-descriptors", func(w *workload) { w.feature = multiDescriptorFeature }, weirRLS)
	for _, store := range []storeKind{storeMemory, storeRedis, storeDelayedRedis} {
		addScenario(fmt.Sprint("batch/", store), func(w *workload) { w.store, w.keyCount, w.callerCount, w.feature.largeRequests = store, 20, 1, true }, weirCheckBatch)
	}

	addScenario("cluster/library", func(w *workload) { w.store = storeCluster }, weirLibrary)
	addScenario("cluster/several-limits", func(w *workload) { w.store, w.feature = storeCluster, multiLimitFeature }, weirProxy)
	addScenario("far-redis/library", func(w *workload) { w.store = storeDelayedRedis }, weirLibrary, ululeLimiter)
	addScenario("far-redis/proxy", func(w *workload) { w.store, w.offeredRate = storeDelayedRedis, 5000 }, weirProxy, nginxLua)

	for _, store := range stores {
		for _, keySet := range []struct {
			name     string
			keyCount int
			zipf     bool
		}{{"1", 1, false}, {"100k", 100_000, false}, {"100k-zipf", 100_000, true}, {"10M", 10_000_000, false}, {"10M-zipf", 10_000_000, true}} {
			addScenario(fmt.Sprintf("keys/%s/%s", store, keySet.name), func(w *workload) {
				setStore(w, store, true)
				w.keyCount, w.zipf = keySet.keyCount, keySet.zipf
			}, weirLibrary)
		}
	}

	for _, ruleCount := range []int{1, 30, 1000} {
		addScenario(fmt.Sprint("rules/", ruleCount), func(w *workload) {
			setStore(w, storeMemory, true)
			w.ruleCount = ruleCount
		}, weirMiddleware)
	}

	for _, connectionCount := range []int{1, 16, 2000} {
		addScenario(fmt.Sprint("connections/", connectionCount), func(w *workload) { w.callerCount = connectionCount }, weirProxy, nginxLua)
	}

	addScenario("size/browser-headers", func(w *workload) { w.feature = browserHeadersFeature }, weirProxy, nginxLua)
	for _, payload := range []struct {
		name                        string
		size, keyCount, callerCount int
	}{{"100B", 100, 5000, 64}, {"64KiB", 64 << 10, 200, 64}, {"10MiB", maxBodyBytes, 4, 4}} {
		for _, direction := range []string{"upload", "download"} {
			addScenario(strings.Join([]string{"size", direction, payload.name}, "/"), func(w *workload) {
				w.keyCount, w.callerCount, w.feature = payload.keyCount, payload.callerCount, newUploadFeature(payload.size)
				if direction == "download" {
					w.feature = newDownloadFeature(payload.size)
				}
			}, weirProxy, nginxLua)
		}
	}
	return scenarios
}
