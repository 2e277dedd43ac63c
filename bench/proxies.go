package main

import (
	"embed"
	"net"
	"os"
	"path/filepath"
	"text/template"

	"github.com/weir/weir/internal/testutil/testcert"
)

var (
	//go:embed peers/nginx.conf peers/traefik*.yaml
	peerFiles     embed.FS
	peerTemplates = template.Must(template.ParseFS(peerFiles, "peers/*"))

	//go:embed peers/incr.lua
	incrScript string
)

// peerConfig is the data for the templates in peers/.
type peerConfig struct {
	Dir, Listen, Upstream string
	RedisHost, RedisPort  string
	Script                string // the SHA-1 of incr.lua, or empty for limit_req
	Limit, Burst, Seconds int64
	Callers               int

	// Only nginx.conf reads the following fields.
	HTTP2, GRPC    bool
	Certs          *testcert.Set // nil for a cleartext listener
	UpstreamCAFile string        // empty for a cleartext upstream
}

func (h *harness) newPeerConfig(w workload, b redisBackend) peerConfig {
	host, port, _ := net.SplitHostPort(b.addr) // host and port are empty for the memory store.
	upstreamAddr, caFile := h.startUpstream(w.upstream)
	config := peerConfig{
		Dir: h.TempDir(), Upstream: upstreamAddr, Listen: h.findFreeAddrs(1)[0],
		RedisHost: host, RedisPort: port,
		Limit: w.limit, Burst: w.limit - 1, Seconds: int64(limitPeriod.Seconds()), Callers: w.callerCount,
		HTTP2: w.h2load != nil, GRPC: w.upstream == upstreamGRPC, UpstreamCAFile: caFile,
	}
	if w.usesH2loadTLS() {
		config.Certs = testcert.New(h)
	}
	return config
}

func (c peerConfig) renderTemplate(h *harness, name string) (path string) {
	file, err := os.Create(filepath.Join(c.Dir, name))
	h.requireNoError(err)
	defer file.Close()
	h.requireNoError(peerTemplates.ExecuteTemplate(file, name, c))
	return file.Name()
}

func newPeerProxy(name string, start func(*harness, peerConfig, redisBackend) *serverProcess) implementation {
	impl := newServerImplementation(name, func(h *harness, w workload, b redisBackend) instance {
		config := h.newPeerConfig(w, b)
		process := start(h, config, b)
		e := endpoint{addr: config.Listen, protocol: proxyProtocol, workload: w}
		if config.Certs != nil {
			e.tlsConfig = newClientTLSConfig(config.Certs)
		}
		inst := e.newInstance(process)
		// wrk counts statuses 500 and 429 together, so only the log reveals errors.
		inst.requireNoFailures = func() { process.requireNoLogMatch(`\[(error|crit|alert|emerg)\]| ERR `) }
		return inst
	})
	impl.needsExternalProgram = true
	return impl
}

var nginxLua = newPeerProxy("nginx + Lua + Redis", func(h *harness, c peerConfig, b redisBackend) *serverProcess {
	var err error
	c.Script, err = b.nodes[0].Do("SCRIPT", "LOAD", incrScript).ToString()
	h.requireNoError(err)
	return startNginx(h, c, b)
})

var nginxLimitReq = newPeerProxy("", startNginx).newVariant("nginx limit_req (unshared)", func(w *workload) { w.store = storeMemory })

func startNginx(h *harness, c peerConfig, _ redisBackend) *serverProcess {
	return h.startServer(h.newCommand(serverCore, nil, "nginx", "-e", "stderr", "-c", c.renderTemplate(h, "nginx.conf")), c.Listen)
}

var traefik = newPeerProxy("Traefik, tuned", func(h *harness, c peerConfig, _ redisBackend) *serverProcess {
	c.renderTemplate(h, "traefik-routes.yaml")
	s := h.startServer(h.newCommand(serverCore, []string{"GOGC=800"}, "traefik", "--configFile", c.renderTemplate(h, "traefik.yaml")), c.Listen)
	// Traefik accepts connections before it has loaded its routes.
	sendProbe := endpoint{addr: c.Listen, protocol: proxyProtocol}.dialHTTP1(h)
	s.waitUntilReady(func() error {
		_, err := sendProbe(formatKey(-1))
		return err
	})
	return s
})
