package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
)

type versionCommand struct {
	JSON bool `help:"Print JSON."`
}

func (c *versionCommand) Run() error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	if c.JSON {
		return printJSON(map[string]string{"version": getVersion(), "go": runtime.Version(), "platform": platform})
	}
	_, err := fmt.Println("weir", getVersion(), runtime.Version(), platform)
	return err
}

// buildVersion is set with -ldflags=-X, for builds without VCS metadata.
var buildVersion string

// getVersion returns buildVersion if it is set, or else the module version in the build
// info (a tag or a pseudo-version), or else "(devel)".
func getVersion() string {
	var moduleVersion string
	if info, ok := debug.ReadBuildInfo(); ok {
		moduleVersion = info.Main.Version
	}
	return cmp.Or(buildVersion, moduleVersion, "(devel)")
}
