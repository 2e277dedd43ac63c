package main

import (
	"slices"

	"github.com/weir/weir"
)

// listTargetScenarios returns the scenarios that have performance targets. Every
// implementation whose name starts with "Weir" must also have no excess admissions.
func listTargetScenarios() []scenario {
	var (
		lib, proxy      = weirLibrary, weirProxy
		pooledPeers     = []implementation{ululeLimiter, redisRate}
		pipelinedPeers  = []implementation{newPipelinedVariant(ululeLimiter), newPipelinedVariant(redisRate)}
		redisLibraries  = slices.Concat([]implementation{lib}, pooledPeers, pipelinedPeers)
		memoryLibraries = []implementation{lib, goLimiter, throttledGCRA, timeRate}
		proxies         = []implementation{proxy, nginxLua, traefik, nginxLimitReq}

		fiveLimits    = lib.newVariant("Weir, 5 limits", func(w *workload) { w.limitCount = 5 })
		weirLogSize   = newLogSizeImplementation("Weir", startWeir)
		sortedSetSize = newLogSizeImplementation(sortedSet.name, startSortedSet)
		longLog       = weirFullLog.newVariant("Weir, limit 100,000", nil)
		shortLog      = weirFullLog.newVariant("Weir, limit 100", func(w *workload) { w.limit = 100 })
		manyRules     = proxy.newVariant("Weir, 1,000 rules", nil)
		oneRule       = proxy.newVariant("Weir, 1 rule", func(w *workload) { w.ruleCount = 1 })
		accounts      = weirAccounts.newVariant("Weir, accounts and metering", nil)
		plainLimit    = proxy.newVariant("Weir, 1 limit", nil)
		withAdaptive  = proxy.newVariant("Weir, with an adaptive limit", func(w *workload) { w.feature = adaptiveFeature })
		longReplay    = weirReplay.newVariant("Weir, four times the lines", func(w *workload) { w.logLineCount *= 4 })
	)
	// The counters are process-wide, so these per-request bounds allow for the harness's own
	// allocations and round trips.
	const maxAllocations, maxRoundTrips = 0.001, 1.01

	return []scenario{
		{
			"redis/100k-keys", workload{store: storeRedis, keyCount: 100_000, callerCount: 256, offeredRate: 20_000}, redisLibraries,
			[]target{
				newMinThroughputTarget(4, lib, pooledPeers...), newMaxTarget(0.3, lib, metricRedisCPU, pooledPeers...),
				newMinThroughputTarget(4, lib, pipelinedPeers...), newMaxTarget(0.3, lib, metricRedisCPU, pipelinedPeers...),
			},
		},
		{
			"redis/log", workload{store: storeRedis, algorithm: weir.AlgorithmSlidingWindowLog, keyCount: 100_000, callerCount: 256},
			[]implementation{lib, sortedSet, newPipelinedVariant(sortedSet)},
			[]target{newMinThroughputTarget(2, lib, sortedSet), newMinThroughputTarget(2, lib, newPipelinedVariant(sortedSet))},
		},
		{
			"redis/hot-key", workload{store: storeRedis, keyCount: 1, callerCount: 256}, redisLibraries,
			[]target{newMinThroughputTarget(20, lib, pooledPeers...), newMinThroughputTarget(20, lib, pipelinedPeers...)},
		},
		{
			"redis/one-caller", workload{store: storeRedis, keyCount: 1000, callerCount: 1},
			[]implementation{lib, ululeLimiter, redisRate, fiveLimits},
			[]target{newMinThroughputTarget(0.9, lib, pooledPeers...), newMaxTarget(maxRoundTrips, fiveLimits, metricRoundTrips)},
		},
		{
			"memory/1M-keys", workload{store: storeMemory, keyCount: 1_000_000, callerCount: 2}, memoryLibraries,
			[]target{newMinThroughputTarget(2, lib, memoryLibraries[1:]...), newMaxTarget(maxAllocations, lib, metricAllocations), newMaxTarget(64, lib, metricBytesPerKey)},
		},
		{
			"memory/1k-keys", workload{store: storeMemory, keyCount: 1000, callerCount: 2}, memoryLibraries,
			[]target{newMinThroughputTarget(1.2, lib, memoryLibraries[1:]...), newMaxTarget(maxAllocations, lib, metricAllocations)},
		},
		{
			"proxy/100k-keys", workload{store: storeRedis, keyCount: 100_000, callerCount: 128, offeredRate: 10_000}, proxies,
			[]target{newMinThroughputTarget(1.3, proxy, nginxLua), newMinThroughputTarget(2.5, proxy, traefik), newMaxTarget(1, proxy, metricP99, nginxLua, traefik)},
		},
		{
			"proxy/flood", workload{store: storeRedis, keyCount: 100, callerCount: 128, limit: 10, flood: true, offeredRate: 10_000}, proxies,
			[]target{newMinThroughputTarget(2, proxy, nginxLua), newMaxTarget(2, proxy, metricRedisPercent)},
		},
		{
			"proxy/adaptive", workload{store: storeRedis, keyCount: 100_000, callerCount: 128},
			[]implementation{withAdaptive, proxy},
			[]target{newMinThroughputTarget(0.95, withAdaptive, proxy)},
		},
		{
			"proxy/rules", workload{store: storeRedis, keyCount: 100_000, callerCount: 128, ruleCount: 1000},
			[]implementation{manyRules, oneRule},
			[]target{newMinThroughputTarget(0.9, manyRules, oneRule)},
		},
		{
			"proxy/accounts", workload{store: storeRedis, algorithm: weir.AlgorithmFixedWindow, keyCount: 100_000, callerCount: 128},
			[]implementation{accounts, plainLimit},
			[]target{newMinThroughputTarget(0.85, accounts, plainLimit)},
		},
		{
			"decision/rls", workload{store: storeRedis, keyCount: 100_000, callerCount: 128, offeredRate: 10_000},
			[]implementation{weirRLS, weirEnvoyConfig, emptyHandlerRLS, libraryOnlyRLS},
			[]target{newMinThroughputTarget(0.67, weirRLS, emptyHandlerRLS), newMinThroughputTarget(0.67, weirEnvoyConfig, emptyHandlerRLS)},
		},
		{
			"decision/check", workload{store: storeRedis, keyCount: 100_000, callerCount: 128, offeredRate: 10_000},
			[]implementation{weirCheck, emptyHandlerCheck, libraryOnlyCheck},
			[]target{newMinThroughputTarget(0.67, weirCheck, emptyHandlerCheck)},
		},
		{
			"log/size", workload{store: storeRedis, algorithm: weir.AlgorithmSlidingWindowLog, keyCount: 5, callerCount: 1, limit: 1000},
			[]implementation{weirLogSize, sortedSetSize},
			[]target{newMaxTarget(0.2, weirLogSize, metricBytesPerKey, sortedSetSize)},
		},
		{
			"log/cost-redis", workload{store: storeRedis, keyCount: 1, callerCount: 1, limit: 100_000},
			[]implementation{longLog, shortLog},
			[]target{newMinThroughputTarget(0.5, longLog, shortLog), newMaxTarget(2, longLog, metricRedisCPU, shortLog)},
		},
		{
			"log/cost-memory", workload{store: storeMemory, keyCount: 1, callerCount: 1, limit: 100_000},
			[]implementation{longLog, shortLog},
			[]target{newMinThroughputTarget(0.5, longLog, shortLog)},
		},
		{
			"replay", workload{logLineCount: 1_000_000},
			[]implementation{weirReplay, longReplay},
			[]target{newMinThroughputTarget(1e6, weirReplay), newMaxTarget(1.25, longReplay, metricRSS, weirReplay)},
		},
	}
}
