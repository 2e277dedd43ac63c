package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/server/logthrottle"
	"github.com/weir/weir/redisstore"
)

// A flag with a "sets" tag overrides the policy file field that the tag names.
type serveCommand struct {
	Config         string   `env:"WEIR_CONFIG" placeholder:"FILE" help:"Policy file, reloaded when it changes."`
	Listen         string   `env:"WEIR_LISTEN" sets:"listen" placeholder:"ADDR" help:"Address of the proxy; :8080 by default."`
	Upstream       []string `env:"WEIR_UPSTREAM" sets:"upstream" placeholder:"URL" help:"Upstream to forward requests to; of several, the least loaded is used."`
	Rate           []string `env:"WEIR_RATE" sets:"limits.${default_limit}.rate" sep:"none" placeholder:"100/min" help:"Limit for each client address; repeat it for several periods."`
	Adaptive       bool     `env:"WEIR_ADAPTIVE" help:"Protect each upstream from overload, and share it fairly among client addresses."`
	Redis          string   `env:"WEIR_REDIS" sets:"store.url" placeholder:"URL" help:"Redis that stores shared usage; without it, limits are per node."`
	StateFile      string   `env:"WEIR_STATE_FILE" sets:"store.file" placeholder:"FILE" help:"File that keeps usage, bans and overrides over a restart, or off; by default in ~/.local/state/weir."`
	AdminListen    string   `env:"WEIR_ADMIN_LISTEN" sets:"admin_listen" placeholder:"ADDR" help:"Address of the dashboard, health checks and metrics; 127.0.0.1:8089 by default."`
	DecisionListen string   `env:"WEIR_DECISION_LISTEN" sets:"decision_listen" placeholder:"ADDR" help:"Address of the decision API and forward-auth, authenticated with WEIR_DECISION_TOKEN if it is set."`
	RLSListen      string   `env:"WEIR_RLS_LISTEN" sets:"rls_listen" placeholder:"ADDR" help:"Address of Envoy's rate limit service."`
	EnvoyConfig    string   `env:"WEIR_ENVOY_CONFIG" sets:"envoy.config" placeholder:"PATH" help:"File or directory of envoyproxy/ratelimit YAML configuration."`
	TrustedProxies []string `env:"WEIR_TRUSTED_PROXIES" sets:"trusted_proxies" placeholder:"CIDR" help:"Peers that may report a client's address."`
	ClientIPHeader string   `name:"client-ip-header" env:"WEIR_CLIENT_IP_HEADER" sets:"client_ip_header" placeholder:"NAME" help:"Header in which a trusted proxy reports the client's address; X-Forwarded-For by default."`
	ProxyProtocol  bool     `env:"WEIR_PROXY_PROTOCOL" sets:"proxy_protocol" help:"Accept PROXY protocol v1 and v2 headers from trusted proxies."`
	CORSOrigins    []string `name:"cors-origins" env:"WEIR_CORS_ORIGINS" sets:"cors.origins" placeholder:"ORIGIN" help:"Origins whose pages may read Weir's own responses with credentials."`
	LogFormat      string   `env:"WEIR_LOG_FORMAT" enum:"text,json" default:"text" help:"Format of the log on standard error: text or json."`
}

func (*serveCommand) Help() string {
	return `Limit each client of one service, protect it from overload, or load a policy file:

	weir serve --upstream http://localhost:3000 --rate 100/min
	weir serve --upstream http://localhost:3000 --adaptive
	weir serve --config weir.yaml

A flag overrides its environment variable, which overrides the policy file. Set WEIR_ADMIN_TOKEN to use the dashboard and the admin commands from other hosts.`
}

func (c *serveCommand) Run(cli *kong.Context) error {
	setMemoryLimit()
	ctx := newSignalContext()
	reloadSignals := make(chan os.Signal, 1)
	signal.Notify(reloadSignals, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // keep serving if the log consumer closes its pipe

	options, err := buildPolicyOptions(cli)
	if err != nil {
		return err
	}
	if c.Adaptive {
		options = append(options, compiler.Set("--adaptive", "limits."+compiler.AdaptiveLimitName+".concurrent", "adaptive"))
	}
	decisionToken, tokenIsSet := os.LookupEnv("WEIR_DECISION_TOKEN")
	if decisionToken = strings.TrimSpace(decisionToken); tokenIsSet && decisionToken == "" {
		return errors.New("WEIR_DECISION_TOKEN is empty; set a value or omit it")
	}
	stderr := logthrottle.NewQueue(os.Stderr)
	defer stderr.Flush(time.Second)
	srv, err := server.New(server.Options{
		Load: func() (*compiler.File, error) {
			if c.Config == "" {
				return compiler.New(options...)
			}
			return compiler.Load(c.Config, options...)
		},
		FindStateDirectory: findStateDirectory,
		AdminToken:         readAdminToken(),
		DecisionToken:      decisionToken,
		Reload:             reloadSignals,
		Log:                c.newLogger(stderr),
		AccessLog:          os.Stdout,
		Version:            getVersion(),
	})
	if err != nil {
		return err
	}
	return srv.Run(ctx)
}

// findStateDirectory returns the directory of the default state files. systemd sets
// STATE_DIRECTORY to a list of paths, and the XDG specification ignores a relative path.
func findStateDirectory() (string, error) {
	if directories := filepath.SplitList(os.Getenv("STATE_DIRECTORY")); len(directories) > 0 && directories[0] != "" {
		return directories[0], nil
	}
	if directory := os.Getenv("XDG_STATE_HOME"); filepath.IsAbs(directory) {
		return filepath.Join(directory, "weir"), nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, ".local", "state", "weir"), err
}

func (c *serveCommand) newLogger(w io.Writer) *slog.Logger {
	if c.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(w, nil))
	}
	return slog.New(slog.NewTextHandler(w, nil))
}

// buildPolicyOptions returns compiler options that override the policy file with the
// flags and environment variables that are set.
func buildPolicyOptions(cli *kong.Context) ([]compiler.Option, error) {
	options := []compiler.Option{compiler.WithStoreCheck(redisstore.CheckURL)}
	var emptyValueErrors []error
	for _, flag := range cli.Selected().Flags {
		source, isSet := findFlagSource(cli, flag)
		if !isSet {
			continue
		}
		values, isList := reflect.TypeAssert[[]string](flag.Target)
		if !isList {
			values = []string{fmt.Sprint(flag.Target.Interface())}
		}
		// An empty value usually comes from an unset shell variable. Treating it as absent
		// would silently remove a limit or the shared store.
		if strings.TrimSpace(strings.Join(values, "")) == "" {
			emptyValueErrors = append(emptyValueErrors, errors.New(source+" is empty; set a value or omit it"))
		} else if field := flag.Tag.Get("sets"); field != "" {
			options = append(options, compiler.Set(source, strings.ReplaceAll(field, "${default_limit}", compiler.DefaultLimitName), values...))
		}
	}
	return options, errors.Join(emptyValueErrors...)
}

// findFlagSource returns the name of the command-line flag that set flag or, if there is
// none, the name of the environment variable.
func findFlagSource(cli *kong.Context, flag *kong.Flag) (source string, isSet bool) {
	if slices.ContainsFunc(cli.Path, func(p *kong.Path) bool { return p.Flag == flag }) {
		return "--" + flag.Name, true
	}
	for _, name := range flag.Envs {
		if _, ok := os.LookupEnv(name); ok {
			return name, true
		}
	}
	return "", false
}
