package redisstore_test

import (
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/internal/testutil/testcert"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

func TestSingleServerURLs(t *testing.T) {
	t.Parallel()
	const specialPassword = "p@ss/w#rd?%"
	socket := filepath.Join(testutil.Must(os.MkdirTemp("", "weir")), "redis.sock")
	t.Cleanup(func() { _ = os.RemoveAll(filepath.Dir(socket)) })
	server := redistest.Start(t, "--requirepass", specialPassword)
	if err := os.Symlink(testutil.Must(server.Do("CONFIG", "GET", "unixsocket").AsStrMap())["unixsocket"], socket); err != nil {
		t.Fatal(err)
	}
	credentials := ":" + url.QueryEscape(specialPassword) + "@"
	for db, url := range map[string]string{
		"db0": "redis://" + credentials + server.Addr + "/",
		"db1": "redis://default" + credentials + server.Addr + "/1",
		"db2": "valkey://" + credentials + server.Addr + "?db=2&protocol=2&client_name=gateway&dial_timeout=5s",
		"db3": "unix://" + credentials + socket + "?db=3",
	} {
		newNodeGroup(t, url, redisstore.Options{}).assertSharedQuota("client", quota)
		if keys := server.Info(db); !strings.HasPrefix(keys, "keys=2,") {
			t.Errorf("%s holds %q, expected 2 keys", db, keys)
		}
	}
}

func TestWrongCredentials(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "--requirepass", "correct")
	for _, url := range []string{
		server.URL(),
		withCredentials(server.URL(), ":"+password),
		withCredentials(server.URL(), "nobody:"+password),
		withCredentials(server.URL(), ":"+password) + "?protocol=2",
	} {
		assertNewFails(t, url, redisstore.Options{}, "check the user and password")
	}
	assertNewFails(t, withCredentials(server.URL(), ":correct")+"/99", redisstore.Options{}, "DB index")
}

func withTLSFiles(url string, certs *testcert.Set) string {
	return withParameters(url, "ca_file="+certs.CAFile, "cert_file="+certs.Client.CertFile, "key_file="+certs.Client.KeyFile)
}

func TestTLS(t *testing.T) {
	t.Parallel()
	certs, untrustedCerts := testcert.New(t), testcert.New(t)
	server := redistest.StartTLS(t, certs)
	newNodeGroup(t, withTLSFiles(server.URL(), certs), redisstore.Options{}).assertSharedQuota("client", quota)

	urlWithCA := withParameters(server.URL(), "ca_file="+certs.CAFile)
	for url, hint := range map[string]string{
		withTLSFiles(server.URL(), untrustedCerts):                       "ca_file",
		withTLSFiles(server.URL(), certs) + "&server_name=other.invalid": "server_name",
		urlWithCA:                             "cert_file",
		"redis://" + server.Addr:              "use rediss://",
		"rediss://" + redistest.Start(t).Addr: "use redis://",
		withParameters(urlWithCA, "cert_file="+untrustedCerts.Client.CertFile, "key_file="+untrustedCerts.Client.KeyFile): "cert_file",
	} {
		assertNewFails(t, url, redisstore.Options{}, hint)
	}
}

func TestClusterOverTLS(t *testing.T) {
	t.Parallel()
	certs := testcert.New(t)
	cluster := redistest.StartClusterTLS(t, certs, 2, 0, "--requirepass", "correct")
	nodes := newNodeGroup(t, withTLSFiles(withCredentials(cluster.URL(), ":correct"), certs), redisstore.Options{})
	nodes.assertSharedQuota(nodes[0].findKeyInPartition(0, "first"), quota)
	nodes.assertSharedQuota(nodes[0].findKeyInPartition(partitionCount-1, "last"), quota)
	assertNewFails(t, withTLSFiles(withCredentials(cluster.URL(), ":"+password), certs), redisstore.Options{}, "check the user and password")
}

func TestSentinelOverTLSWithPasswords(t *testing.T) {
	t.Parallel()
	certs := testcert.New(t)
	group := redistest.StartSentinelTLS(t, certs, "sentinel-secret", "--requirepass", "correct")
	buildURL := func(password, sentinelPassword string) string {
		return withTLSFiles(withCredentials(group.URL(), ":"+password), certs) + "&sentinel_password=" + sentinelPassword
	}
	newNodeGroup(t, buildURL("correct", "sentinel-secret"), redisstore.Options{}).assertSharedQuota("client", quota)
	assertNewFails(t, buildURL(password, "sentinel-secret"), redisstore.Options{}, "check the user and password")
	assertNewFails(t, buildURL("correct", password), redisstore.Options{}, "sentinel_password")
	assertNewFails(t, strings.Replace(buildURL("correct", "sentinel-secret"), "master_set=", "master_set=not-", 1), redisstore.Options{}, "master_set")
}

func TestTopologyMismatchFailsAtStartup(t *testing.T) {
	t.Parallel()
	server, group := redistest.Start(t), redistest.StartSentinel(t)
	assertNewFails(t, withParameters(server.URL(), "master_set=weir"), redisstore.Options{}, "master_set")
	assertNewFails(t, withParameters(server.URL(), "addr="+group.Nodes[0].Addr), redisstore.Options{}, "master_set")
	assertNewFails(t, group.Sentinels[0].URL(), redisstore.Options{}, "master_set")
}

// readDocumentedACL returns the rules of the ACL line in docs/redis.md.
func readDocumentedACL(t *testing.T) []string {
	t.Helper()
	line := regexp.MustCompile(`(?m)^ACL SETUSER weir (.*)$`).FindSubmatch(testutil.Must(os.ReadFile("../docs/redis.md")))
	if line == nil {
		t.Fatal("docs/redis.md has no ACL line")
	}
	return strings.Fields(string(line[1]))
}

const documentedCredentials = "weir:PASSWORD"

// setACL replaces the ACL rules of the user weir on each server.
func setACL(rules []string, servers ...*redistest.Server) {
	for _, server := range servers {
		server.Do(append([]string{"ACL", "SETUSER", "weir", "reset"}, rules...)...)
	}
}

// runEveryCommand runs every branch of decide.lua for each algorithm, with both clocks,
// charges and lists a meter, and writes, reads and expires a key-value record.
func runEveryCommand(t *testing.T, url string) {
	t.Helper()
	backend := testutil.Must(redisstore.New(withCredentials(url, documentedCredentials), redisstore.Options{Timeout: time.Minute}))
	defer backend.Close()
	assertKVContract(t, kvstore.Unwrap(backend))
	clock := new(fakeClock)
	for key, now := range map[string]func() time.Time{"Redis's clock": nil, "the caller's clock": clock.now} {
		n := newNode(t, withCredentials(url, documentedCredentials), redisstore.Options{Clock: now})
		key = n.findKeyInPartition(0, key)
		for _, rule := range compileAllAlgorithms(quota) {
			runCheck := func(c weir.Check) weir.Check {
				checks := []weir.Check{c}
				if d := n.mustDecide(checks...); !d.Allowed || d.Degraded {
					t.Errorf("%v: got %+v", rule.Params.Kind, d)
				}
				return checks[0]
			}
			var charge weir.Check
			for i := range 12 {
				clock.advance(time.Duration(i%2) * time.Second)
				charge = runCheck(newChecks(key, rule)[0])
			}
			runCheck(charge.Adjustment(-1))
			runCheck(weir.Check{Rule: rule, Key: key, Mode: store.Clear})
		}
		if now == nil {
			n.mustDecide(newMeterCheck("acme")) // not in partition 0, which may be migrating
			n.assertMeters(map[string]int64{"acme": 1})
		}
		for _, ttl := range []time.Duration{time.Hour, -time.Hour} {
			if _, err := kvstore.Unwrap(n.store).Put(t.Context(), key, kvstore.Record{Name: ttl.String(), Revision: 1, ExpiresAt: time.Now().Add(ttl)}); err != nil {
				t.Error(err)
			}
		}
		if records, err := kvstore.ReadAll(t.Context(), kvstore.Unwrap(n.store), key); len(records) != 1 {
			t.Errorf("the table contains %v: %v", records, err)
		}
	}
}

func TestDocumentedACLIsSufficientAndMinimal(t *testing.T) {
	t.Parallel()
	acl := readDocumentedACL(t)
	server := redistest.Start(t, "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")
	group, cluster := redistest.StartSentinel(t), redistest.StartCluster(t, 2, 0)
	cluster.BeginMigration(findSlot(t, cluster, 0), cluster.Nodes[1])
	servers := append([]*redistest.Server{server, group.Primary()}, cluster.Nodes...)
	setACL(acl, servers...)

	runEveryCommand(t, server.URL()+"/1")
	runEveryCommand(t, group.URL())
	runEveryCommand(t, cluster.URL())
	idle := newNode(t, withCredentials(server.URL(), documentedCredentials), redisstore.Options{})
	testutil.WaitUntil(t, "the eviction warning", func() bool { return idle.countLogMatches("may evict") > 0 })
	testutil.WaitUntil(t, "an idle connection's PING", func() bool {
		return regexp.MustCompile(`cmd=ping.* user=weir`).MatchString(listClients(server))
	})

	var stats string
	for _, server := range servers {
		for _, entry := range testutil.Must(server.Do("ACL", "LOG").ToArray()) {
			// CLIENT SETINFO is optional: rueidis ignores its denial.
			if denied := testutil.Must(entry.AsMap())["object"]; !strings.HasPrefix(testutil.Must(denied.ToString()), "client") {
				t.Errorf("Redis denied %s", testutil.Must(denied.ToString()))
			}
		}
		stats += testutil.Must(server.Do("INFO", "commandstats").ToString())
	}
	for _, rule := range acl {
		// Which subcommand reads the slot map depends on the version.
		if command, _, _ := strings.Cut(rule, "|"); rule[0] == '+' && !regexp.MustCompile(`cmdstat_`+command[1:]+`[:|]`).MatchString(stats) {
			t.Errorf("the ACL rule %s was not used", rule)
		}
	}
}

func TestMissingPermissionFailsAtStartup(t *testing.T) {
	t.Parallel()
	server, cluster := redistest.Start(t), redistest.StartCluster(t, 2, 0)
	for _, missing := range []string{"-evalsha", "-time", "-mget", "-set", "-setrange", "-del", "-rpush", "-lrange", "-lindex", "-lset", "-ltrim", "-pexpireat", "resetkeys"} {
		setACL(append(readDocumentedACL(t), missing), server)
		t.Run(missing, func(t *testing.T) {
			assertNewFails(t, withCredentials(server.URL(), documentedCredentials), redisstore.Options{}, "docs/redis.md")
		})
	}
	setACL(append(readDocumentedACL(t), "-cluster"), cluster.Nodes...)
	for _, url := range []string{cluster.URL(), cluster.Nodes[0].URL(), cluster.Nodes[1].URL()} {
		assertNewFails(t, withCredentials(url, documentedCredentials), redisstore.Options{}, "docs/redis.md")
	}
}

func TestCallerClockWorksWithoutTimeCommand(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "--rename-command", "TIME", "")
	assertNewFails(t, server.URL(), redisstore.Options{}, "the caller's clock")

	clock := new(fakeClock)
	nodes := newNodeGroup(t, server.URL(), redisstore.Options{Clock: clock.now})
	nodes.assertSharedQuota("client", quota)
	clock.advance(day)
	nodes.assertSharedQuota("client", quota)
	for _, key := range listKeys(server) {
		if ttl := time.Duration(queryInt(server, "PTTL", key)) * time.Millisecond; ttl < day || ttl > day+time.Minute {
			t.Errorf("a day's usage is kept for %v, expected a TTL from 24h to 24h1m", ttl)
		}
	}
}

func TestEvictionWarning(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, c := range []struct {
		maxmemory, policy string
		warningCount      int
	}{{"1gb", "allkeys-lru", 1}, {"1gb", "volatile-ttl", 1}, {"1gb", "noeviction", 0}, {"0", "allkeys-lru", 0}} {
		server.Do("CONFIG", "SET", "maxmemory", c.maxmemory)
		server.Do("CONFIG", "SET", "maxmemory-policy", c.policy)
		n := newNode(t, withParameters(server.URL(), "client_name="+c.maxmemory+c.policy), redisstore.Options{})
		waitForEvictionCheck(t, server, c.maxmemory+c.policy)
		testutil.WaitUntil(t, "the warning", func() bool { return n.countLogMatches("may evict") >= c.warningCount })
		if n.store.Close(); n.countLogMatches("may evict") != c.warningCount {
			t.Errorf("%+v: logged %q", c, n.log)
		}
	}
}
