package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/debug"
	"strconv"
	"syscall"

	"github.com/shirou/gopsutil/v4/cpu"
	"github.com/shirou/gopsutil/v4/load"
	"github.com/shirou/gopsutil/v4/process"
)

// A cpuList is a list of CPUs in taskset's syntax.
type cpuList string

const (
	serverCore cpuList = "0"
	loadCore   cpuList = "1" // the load generator, Redis and the upstream
	bothCores  cpuList = "0,1"
)

func canSetAffinity() bool {
	return exec.Command("taskset", "-c", string(serverCore), "taskset", "-c", string(loadCore), "true").Run() == nil
}

// propagateFileLimit makes child processes inherit the RLIMIT_NOFILE that the Go runtime
// raised at startup. Without an explicit Setrlimit they get the original limit, often
// 1,024.
func propagateFileLimit() {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) == nil {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit) // A run that exhausts the limit is reported as invalid.
	}
}

// pinProcess sets this process's CPU affinity, which a Redis started afterwards inherits.
// All implementations of a scenario must pass the same cpus.
func (h *harness) pinProcess(cpus cpuList) {
	maxProcs, gcPercent := 2, 100
	if cpus == loadCore { // The process only generates load, so minimize its CPU use.
		maxProcs, gcPercent = 1, 800
	}
	runtime.GOMAXPROCS(maxProcs)
	debug.SetGCPercent(gcPercent)
	if h.pinned {
		// taskset fails if a thread exits while it iterates over the process's threads,
		// so retry once.
		setAffinity := func() error { return exec.Command("taskset", "-apc", string(cpus), strconv.Itoa(os.Getpid())).Run() }
		if setAffinity() != nil {
			h.requireNoError(setAffinity())
		}
	}
}

// readCPUSeconds returns the user plus system time of process pid.
func (h *harness) readCPUSeconds(pid int) float64 {
	times, err := (&process.Process{Pid: int32(pid)}).Times()
	h.requireNoError(err)
	return times.User + times.System
}

// readRSSMiB returns the resident set size of process pid, or 0 if it has exited.
func readRSSMiB(pid int) float64 {
	info, err := (&process.Process{Pid: int32(pid)}).MemoryInfo()
	if err != nil {
		return 0
	}
	return float64(info.RSS) / mebibyte
}

const mebibyte = 1 << 20

// measureUtilization calls run, and returns metricCore0 and metricCore1 for that interval. It
// returns nil if the processes are not pinned, or the counters cannot be read.
func (h *harness) measureUtilization(run func()) sample {
	before, _ := cpu.Times(true)
	run()
	after, _ := cpu.Times(true)
	if !h.pinned || min(len(before), len(after)) < 2 {
		return nil
	}
	return sample{metricCore0: computeUtilization(before[0], after[0]), metricCore1: computeUtilization(before[1], after[1])}
}

// computeUtilization returns the percentage of time that a core was busy between before
// and after.
func computeUtilization(before, after cpu.TimesStat) float64 {
	sumBusySeconds := func(t cpu.TimesStat) float64 { return t.User + t.Nice + t.System + t.Irq + t.Softirq + t.Steal }
	busySeconds := sumBusySeconds(after) - sumBusySeconds(before)
	return 100 * busySeconds / (busySeconds + after.Idle + after.Iowait - before.Idle - before.Iowait)
}

// measureLiveHeap returns the heap bytes that remain allocated after garbage collection.
func measureLiveHeap() float64 {
	runtime.GC()
	runtime.GC() // The second cycle clears the sync.Pool victim caches.
	return float64(readMemStats().HeapAlloc)
}

func readMemStats() *runtime.MemStats {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return &stats
}

func printEnvironment(out io.Writer, config runConfig) {
	fmt.Fprintf(out, "# Weir compared with other rate limiters\n\n- %s/%s, %d cores", runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	if info, err := cpu.Info(); err == nil && len(info) > 0 {
		fmt.Fprintf(out, ", %s", info[0].ModelName)
	}
	if average, err := load.Avg(); err == nil {
		fmt.Fprintf(out, "; load average %.1f at the start", average.Load1)
	}
	fmt.Fprintf(out, "\n- %s", runtime.Version())
	for _, command := range [][]string{{"redis-server", "-v"}, {"nginx", "-v"}, {"traefik", "version"}, {"wrk", "-v"}, {"h2load", "--version"}} {
		output, _ := exec.Command(command[0], command[1:]...).CombinedOutput() // "wrk -v" exits with status 1.
		if version := regexp.MustCompile(`\d+\.\d+\.\d+`).Find(output); version != nil {
			fmt.Fprintf(out, ", %s %s", command[0], version)
		}
	}
	fmt.Fprintln(out)
	if !config.pinned {
		fmt.Fprintln(out, "- **Not pinned**: taskset is missing, or cores 0 and 1 are unavailable. The targets assume pinning.")
	}
}
