package weir_test

import (
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/weir/weir"

var publicPackages = []string{"weir", "weir/store", "weir/redisstore", "weir/policy", "weir/httplimit", "weir/grpclimit"}

// layers lists the packages in dependency order. A package may import only packages
// of earlier layers, and packages that match the same pattern. "/..." includes subpackages.
var layers = [][]string{
	{"weir/store", "weir/internal/zerocopy", "weir/internal/memorybudget", "weir/internal/limiter/clock", "weir/internal/config/suggest", "weir/internal/control/kvstore", "weir/internal/control/topk"},
	{"weir/internal/limiter/algorithm", "weir/internal/transport/...", "weir/internal/config/yamlfile", "weir/internal/jsonscan", "weir/internal/policy/rational"},
	{"weir/internal/limiter/metering", "weir/internal/overload/..."},
	{"weir/internal/limiter/memstore", "weir/internal/limiter/replication"},
	{"weir/internal/limiter/distributed"},
	{"weir/internal/limiter"},
	{"weir"},
	{"weir/redisstore", "weir/internal/config", "weir/internal/policy/urlpath", "weir/internal/offline/accesslog"},
	{"weir/internal/frontend/checkapi/jsondecode", "weir/internal/policy/body", "weir/internal/policy/jwtauth"},
	{"weir/internal/policy/record"},
	{"weir/internal/policy"},
	{"weir/internal/policy/compiler", "weir/internal/control/overrides", "weir/internal/engine/render"},
	{"weir/policy", "weir/internal/engine", "weir/internal/frontend/grpcstatus"},
	{"weir/internal/frontend/httpadapter", "weir/internal/control/membership", "weir/internal/control/webhook", "weir/internal/offline/replay", "weir/internal/offline/policytest"},
	{"weir/internal/server/dashboard", "weir/internal/server/logthrottle", "weir/internal/server/statefile"},
	{"weir/httplimit", "weir/grpclimit", "weir/internal/frontend/gateway", "weir/internal/frontend/checkapi", "weir/internal/frontend/envoy", "weir/internal/server/admin"},
	{"weir/internal/server"},
	{"weir/internal/demo"},
	{"weir/cmd/...", "weir/internal/testutil/..."},
	{"weir/examples/...", "weir/deploy", "weir/docs", "weir/test/..."},
}

// listPackages returns, for each package, the fields that "go list" prints for template.
func listPackages(t *testing.T, template string, args ...string) map[string][]string {
	t.Helper()
	output, err := exec.Command("go", slices.Concat([]string{"list", "-e", "-f", "{{.ImportPath}} " + template}, args)...).Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	packages := make(map[string][]string)
	for line := range strings.Lines(string(output)) {
		words := strings.Fields(strings.ReplaceAll(line, module, "weir"))
		packages[words[0]] = words[1:]
	}
	return packages
}

// findPattern returns the first of patterns that matches path, or "".
func findPattern(patterns []string, path string) string {
	for _, pattern := range patterns {
		if root, recursive := strings.CutSuffix(pattern, "/..."); path == root || recursive && strings.HasPrefix(path, root+"/") {
			return pattern
		}
	}
	return ""
}

func findLayer(path string) (index int, pattern string) {
	for i, patterns := range layers {
		if pattern := findPattern(patterns, path); pattern != "" {
			return i, pattern
		}
	}
	return -1, ""
}

func TestImportsFollowTheLayers(t *testing.T) {
	for pkg, imports := range listPackages(t, `{{join .Imports " "}}`, "./...") {
		layer, pattern := findLayer(pkg)
		if layer < 0 {
			t.Errorf("%s is in no layer", pkg)
			continue
		}
		for _, imported := range imports {
			if importedLayer, importedPattern := findLayer(imported); importedLayer >= layer && importedPattern != pattern {
				t.Errorf("%s (layer %d) imports %s (layer %d)", pkg, layer, imported, importedLayer)
			}
		}
	}
}

func TestRestrictedImports(t *testing.T) {
	direct := listPackages(t, `{{join .Imports " "}}`, "./...")
	for _, rule := range []struct {
		imported, importers []string
		reason              string
	}{
		{[]string{"github.com/redis/..."}, []string{"weir/redisstore", "weir/internal/testutil/redistest"}, "only redisstore calls Redis in production"},
		{[]string{"github.com/envoyproxy/..."}, []string{"weir/internal/frontend/envoy"}, "Envoy's types are private to the Envoy front end"},
		{[]string{"github.com/prometheus/..."}, []string{"weir/internal/server/admin"}, "other packages use integer counters"},
		{
			[]string{"github.com/valyala/fasthttp"},
			[]string{"weir/internal/transport/...", "weir/internal/frontend/gateway", "weir/internal/frontend/checkapi"},
			"fasthttp's buffers must not outlive a request",
		},
		{[]string{"weir/internal/limiter"}, []string{"weir", "weir/internal/engine", "weir/internal/server"}, "front ends must call the engine"},
		{[]string{"weir/internal/transport/rawconn"}, []string{"weir/internal/transport/...", "weir/internal/frontend/...", "weir/redisstore"}, "only connections on the request path need raw system calls"},
		{
			[]string{"weir/internal/config/yamlfile"},
			[]string{"weir/internal/config", "weir/internal/policy", "weir/internal/policy/compiler", "weir/policy", "weir/internal/frontend/envoy", "weir/internal/server", "weir/cmd/..."},
			"only packages that load files, or report file errors, need the YAML parser",
		},
	} {
		for pkg, imports := range direct {
			if slices.ContainsFunc(imports, func(path string) bool { return findPattern(rule.imported, path) != "" }) && findPattern(rule.importers, pkg) == "" {
				t.Errorf("%s imports %s, which only %s may: %s", pkg, rule.imported, rule.importers, rule.reason)
			}
		}
	}
}

func TestPublicPackagesHaveNoUnneededDependencies(t *testing.T) {
	var (
		grpc       = []string{"google.golang.org/grpc/...", "google.golang.org/protobuf/..."}
		redis      = []string{"github.com/redis/..."}
		serverOnly = []string{"github.com/envoyproxy/...", "github.com/prometheus/...", "github.com/valyala/..."}
	)
	deps := listPackages(t, `{{join .Deps " "}}`, "./...")
	for pkg, forbidden := range map[string][]string{
		"weir/store":      {"weir/internal/..."},
		"weir/policy":     slices.Concat(serverOnly, grpc, redis),
		"weir/httplimit":  slices.Concat(serverOnly, grpc, redis),
		"weir/grpclimit":  slices.Concat(serverOnly, redis),
		"weir/redisstore": slices.Concat(serverOnly, grpc),
	} {
		if len(deps[pkg]) == 0 {
			t.Errorf("%s is not a package", pkg)
		}
		for _, dep := range deps[pkg] {
			if findPattern(forbidden, dep) != "" {
				t.Errorf("%s depends on %s", pkg, dep)
			}
		}
	}
	for _, dep := range deps["weir"] {
		if host, _, _ := strings.Cut(dep, "/"); strings.Contains(host, ".") {
			t.Errorf("the root package depends on %s, which is not in the standard library", dep)
		}
	}
}

// listExposedTypes returns the type of object and the types of its exported methods and
// fields, including promoted methods.
func listExposedTypes(object types.Object) []types.Type {
	if _, isType := object.(*types.TypeName); !isType {
		return []types.Type{object.Type()}
	}
	exposed := []types.Type{types.Unalias(object.Type())}
	for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		if method.Obj().Exported() {
			exposed = append(exposed, method.Type())
		}
	}
	structType, isStruct := object.Type().Underlying().(*types.Struct)
	if !isStruct {
		return append(exposed, object.Type().Underlying())
	}
	for field := range structType.Fields() {
		if field.Exported() {
			exposed = append(exposed, field.Type())
		}
	}
	return exposed
}

func TestPublicAPIExposesNoInternalType(t *testing.T) {
	toImportPath := func(pkg string) string { return module + strings.TrimPrefix(pkg, "weir") }
	for _, pkg := range publicPackages {
		exportFiles := listPackages(t, "{{.Export}}", "-export", toImportPath(pkg))
		imported, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) {
			return os.Open(strings.Join(exportFiles[pkg], " "))
		}).Import(toImportPath(pkg))
		if err != nil {
			t.Fatal(err)
		}
		for _, name := range imported.Scope().Names() {
			if object := imported.Scope().Lookup(name); object.Exported() {
				for _, exposed := range listExposedTypes(object) {
					if strings.Contains(exposed.String(), "/internal/") {
						t.Errorf("%s.%s exposes %s", pkg, name, exposed)
					}
				}
			}
		}
	}
}
