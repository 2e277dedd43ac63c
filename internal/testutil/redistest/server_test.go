package redistest

import (
	"net"
	"testing"
	"time"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/testutil/testcert"
)

func TestRestartKeepsPortAndLosesData(t *testing.T) {
	t.Parallel()
	s := Start(t)
	client := connectClient(t, s.URL())
	setValue(t, client, "key", "value")
	assertValue(t, s, "key", "value")

	s.Kill()
	if _, err := s.Try("PING"); err == nil {
		t.Fatal("PING to a killed server succeeded")
	}
	s.Restart()
	conn, err := net.Dial("tcp", s.Addr)
	if err != nil {
		t.Fatal(err)
	}
	conn.Close()
	if err := s.Do("GET", "key").Error(); !rueidis.IsRedisNil(err) {
		t.Errorf("GET after a restart: error %v, expected a nil reply", err)
	}
}

func TestDoAuthenticatesWithRequirepass(t *testing.T) {
	t.Parallel()
	s := Start(t, "--requirepass", "secret")
	if role := s.Info("role"); role != "master" {
		t.Errorf("role = %q, expected master", role)
	}
	if _, err := s.Try("NO-SUCH-COMMAND"); err == nil {
		t.Error("an unknown command succeeded")
	}
}

func TestPausedServerRepliesAfterResume(t *testing.T) {
	t.Parallel()
	s := Start(t)
	s.Pause()
	pingErr := make(chan error, 1)
	go func() {
		_, err := s.Try("PING")
		pingErr <- err
	}()
	select {
	case err := <-pingErr:
		t.Fatalf("PING returned while paused, with error %v", err)
	case <-time.After(100 * time.Millisecond):
	}
	s.Resume()
	if err := <-pingErr; err != nil {
		t.Fatal(err)
	}
}

func TestTLSWithClientCertificate(t *testing.T) {
	t.Parallel()
	certs := testcert.New(t)
	s := StartTLS(t, certs)
	client, err := rueidis.NewClient(rueidis.ClientOption{InitAddress: []string{s.Addr}, TLSConfig: certs.ClientConfig()})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	setValue(t, client, "key", "value")
	assertValue(t, s, "key", "value")
}

func connectClient(t *testing.T, url string) rueidis.Client {
	t.Helper()
	option, err := rueidis.ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	client, err := rueidis.NewClient(option)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	return client
}

func setValue(t *testing.T, client rueidis.Client, key, value string) {
	t.Helper()
	if err := client.Do(t.Context(), client.B().Set().Key(key).Value(value).Build()).Error(); err != nil {
		t.Fatal(err)
	}
}

func assertValue(t *testing.T, s *Server, key, expected string) {
	t.Helper()
	if actual := s.queryString("GET", key); actual != expected {
		t.Errorf("%s: GET %s = %q, expected %q", s.Addr, key, actual, expected)
	}
}
