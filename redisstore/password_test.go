package redisstore_test

import (
	"errors"
	"io/fs"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// A passwordSource returns fs.ErrNotExist while it has no password.
type passwordSource struct{ password atomic.Pointer[string] }

func (p *passwordSource) getPassword() (string, error) {
	if password := p.password.Load(); password != nil {
		return *password, nil
	}
	return "", fs.ErrNotExist
}

func TestPasswordRotation(t *testing.T) {
	t.Parallel()
	for name, startServers := range map[string]func(*testing.T) (string, []*redistest.Server){
		"single server": func(t *testing.T) (string, []*redistest.Server) {
			server := redistest.Start(t)
			return server.URL(), []*redistest.Server{server}
		},
		"Sentinel": func(t *testing.T) (string, []*redistest.Server) {
			group := redistest.StartSentinelTLS(t, nil, "sentinel-secret")
			return withParameters(group.URL(), "sentinel_password=sentinel-secret"), group.Nodes
		},
		"Cluster": func(t *testing.T) (string, []*redistest.Server) {
			cluster := redistest.StartCluster(t, 2, 0)
			return cluster.URL(), cluster.Nodes
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, servers := startServers(t)
			setACL(readDocumentedACL(t), servers...)
			source := new(passwordSource)
			source.password.Store(new("PASSWORD"))
			s := newStore(t, withCredentials(url, "weir:ignored"), redisstore.Options{Password: source.getPassword})
			decideRequest := func() error { return s.Decide(t.Context(), newChecks("client", countingRules...)) }
			if err := decideRequest(); err != nil {
				t.Fatal(err)
			}

			for _, server := range servers {
				server.Do("ACL", "SETUSER", "weir", "resetpass", ">rotated")
				server.Do("CLIENT", "KILL", "USER", "weir")
			}
			testutil.WaitUntil(t, "the old password to be rejected", func() bool {
				_ = decideRequest() // detects the closed connection
				err := s.Err()
				return err != nil && strings.Contains(err.Error(), "WRONGPASS")
			})
			source.password.Store(nil)
			testutil.WaitUntil(t, "the function's error", func() bool { return errors.Is(s.Err(), fs.ErrNotExist) })
			if err := decideRequest(); !errors.Is(err, store.ErrNotApplied) {
				t.Errorf("without a password Decide returned %v, expected ErrNotApplied", err)
			}
			source.password.Store(new("rotated"))
			testutil.WaitUntilSuccess(t, "recovery", s.Err)
			if err := decideRequest(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestPasswordFailureAtStartupIsAnOutage(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "--requirepass", "correct")
	for _, initial := range []*string{nil, new(password)} {
		source := new(passwordSource)
		source.password.Store(initial)
		s := newStore(t, server.URL(), redisstore.Options{Password: source.getPassword})
		if err := s.Err(); err == nil || !strings.Contains(err.Error(), "password") || strings.Contains(err.Error(), password) {
			t.Errorf("Err returned %v, expected an error about the password, without its value", err)
		}
		source.password.Store(new("correct"))
		testutil.WaitUntilSuccess(t, "recovery", s.Err)
	}
}
