package main_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

const (
	deployDirectory  = "../../deploy/"
	deploymentSecret = "5ec2e7"
)

// A deployment holds the Weir and Redis settings parsed from the files in deploy/.
type deployment struct {
	args, env, redisArgs []string
	policy               string
	gracePeriod          time.Duration
	probePaths           []string
}

// The test overrides only the addresses, the policy path and the store timeout.
func TestDeploymentFilesStartCluster(t *testing.T) {
	t.Parallel()
	for name, parseDeployment := range map[string]func(*testing.T) deployment{"compose": parseComposeDeployment, "kubernetes": parseKubernetesDeployment, "systemd": parseSystemdDeployment} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := parseDeployment(t)
			config := writePolicyFile(t, longStoreTimeout+d.policy)
			p, err := compiler.Load(config)
			testutil.AssertNoError(t, err)
			if shutdownDelay, drainTimeout := p.Proxy.ShutdownDelay, p.Proxy.DrainTimeout; shutdownDelay == 0 || shutdownDelay+drainTimeout >= d.gracePeriod {
				t.Errorf("shutdown_delay is %v and drain is %v, expected a nonzero delay and a sum below the grace period of %v", shutdownDelay, drainTimeout, d.gracePeriod)
			}

			redis := redistest.Start(t, d.redisArgs...)
			testutil.AssertEqual(t, "maxmemory_policy", redis.Info("maxmemory_policy"), "noeviction")
			if d.redisArgs != nil {
				testutil.AssertEqual(t, "aof_enabled", redis.Info("aof_enabled"), "1")
			}
			for i := range d.env {
				d.env[i] = regexp.MustCompile(`[\w-]+:6379`).ReplaceAllString(d.env[i], redis.Addr)
			}
			testutil.AssertEqual(t, "command", d.args[0], "serve")
			d.args[slices.Index(d.args, "/etc/weir/weir.yaml")] = config
			nodes := startCluster(t, 2, d.env, append(d.args[1:], "--upstream", startBackend(t, "").url)...)

			for _, path := range d.probePaths {
				testutil.AssertEqual(t, path, nodes[0].getAdmin(path).status, http.StatusOK)
			}
			testutil.AssertEqual(t, "admin API status without a token", nodes[0].getAdmin("/v1/status").status, http.StatusUnauthorized)
			testutil.AssertEqual(t, "the exit code of weir status", startProcess(t, d.env, "status", "--admin", nodes[0].adminURL).waitForExit(), 0)
			testutil.AssertEqual(t, "proxy status", nodes[0].getProxy("/").status, http.StatusOK)
			testutil.AssertEqual(t, "the exit code of weir override set", startProcess(t, d.env, "override", "set", "per-client", "127.0.0.1", "--rate=0", "--for=1h", "--admin", nodes[0].adminURL).waitForExit(), 0)
			testutil.WaitUntil(t, "the other node to refuse", func() bool { return nodes[1].getProxy("/").header.Get("X-RateLimit-Limit") == "0" })
		})
	}
}

func parseComposeDeployment(t *testing.T) deployment {
	var file struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
			GracePeriod time.Duration `yaml:"stop_grace_period"`
		}
	}
	testutil.AssertNoError(t, yaml.Unmarshal([]byte(readFile(t, deployDirectory+"compose.yaml")), &file))
	gateway := file.Services["gateway-1"]
	d := deployment{
		args: gateway.Command, redisArgs: file.Services["redis"].Command[1:],
		policy: readFile(t, deployDirectory+"policy/weir.yaml"), gracePeriod: gateway.GracePeriod,
	}
	for name, value := range gateway.Environment {
		d.env = append(d.env, name+"="+regexp.MustCompile(`\$\{.*\}`).ReplaceAllString(value, deploymentSecret))
	}
	return d
}

func parseSystemdDeployment(t *testing.T) deployment {
	readSetting := func(name string) string {
		return regexp.MustCompile(`(?m)^` + name + `=(.*)`).FindStringSubmatch(readFile(t, deployDirectory+"weir.service"))[1]
	}
	gracePeriod, err := time.ParseDuration(readSetting("TimeoutStopSec"))
	testutil.AssertNoError(t, err)
	return deployment{
		args: strings.Fields(readSetting("ExecStart"))[1:], env: []string{"WEIR_ADMIN_TOKEN=" + deploymentSecret, "WEIR_REDIS=redis://localhost:6379"},
		policy: readFile(t, deployDirectory+"policy/weir.yaml"), gracePeriod: gracePeriod,
	}
}

type manifest struct {
	Kind string
	Data map[string]string
	Spec struct {
		Template struct {
			Spec struct {
				GracePeriodSeconds int `yaml:"terminationGracePeriodSeconds"`
				Containers         []container
			}
		}
	}
}

type container struct {
	Args  []string
	Env   []struct{ Name, Value string }
	Ports []struct {
		Name   string
		Number int `yaml:"containerPort"`
	}
	Readiness probe `yaml:"readinessProbe"`
	Liveness  probe `yaml:"livenessProbe"`
}

type probe struct {
	Get struct{ Path, Port string } `yaml:"httpGet"`
}

// parseManifests returns the Kubernetes objects in file by kind, with secret references
// replaced by deploymentSecret.
func parseManifests(t *testing.T, file string) map[string]manifest {
	text := strings.ReplaceAll(readFile(t, deployDirectory+"kubernetes/"+file), "$(REDIS_PASSWORD)", deploymentSecret)
	text = regexp.MustCompile(`valueFrom:\s+secretKeyRef:.*`).ReplaceAllString(text, "value: "+deploymentSecret)
	byKind := make(map[string]manifest)
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var m manifest
		err := decoder.Decode(&m)
		if errors.Is(err, io.EOF) {
			return byKind
		}
		testutil.AssertNoError(t, err)
		byKind[m.Kind] = m
	}
}

func parseKubernetesDeployment(t *testing.T) deployment {
	objects := parseManifests(t, "weir.yaml")
	pod := objects["Deployment"].Spec.Template.Spec
	gateway := pod.Containers[0]
	d := deployment{
		args: gateway.Args, redisArgs: parseManifests(t, "redis.yaml")["Deployment"].Spec.Template.Spec.Containers[0].Args[1:],
		policy: objects["ConfigMap"].Data["weir.yaml"], gracePeriod: time.Duration(pod.GracePeriodSeconds) * time.Second,
	}
	for _, variable := range gateway.Env {
		d.env = append(d.env, variable.Name+"="+variable.Value)
	}
	ports := make(map[string]int)
	for _, port := range gateway.Ports {
		ports[port.Name] = port.Number
	}
	for _, p := range []probe{gateway.Readiness, gateway.Liveness} {
		d.probePaths = append(d.probePaths, p.Get.Path)
		assertContains(t, strings.Join(d.env, " "), "WEIR_ADMIN_LISTEN="+net.JoinHostPort("", strconv.Itoa(ports[p.Get.Port])))
	}
	return d
}
