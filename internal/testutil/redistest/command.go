package redistest

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/testutil"
)

// Do runs one command and fails the test on an error. A nil reply is not an
// error.
func (s *Server) Do(args ...string) rueidis.RedisResult {
	s.tb.Helper()
	result, err := s.Try(args...)
	if err != nil {
		s.tb.Fatalf("redistest: %v", err)
	}
	return result
}

// Try is like Do but returns the error, so any goroutine may call it.
//
// Each call opens and closes its own connection, so leak checks and restarts are
// unaffected. It does not follow redirects.
func (s *Server) Try(args ...string) (rueidis.RedisResult, error) {
	result, err := s.sendCommand(args)
	if err != nil && !rueidis.IsRedisNil(err) {
		return result, fmt.Errorf("%s: %q: %w", s.Addr, args, err)
	}
	return result, nil
}

// Info returns one field of INFO, such as "role" or "used_memory", or "" if the
// server has no such field.
func (s *Server) Info(field string) string {
	s.tb.Helper()
	return parseInfoField(s.queryString("INFO", "everything"), field)
}

// InfoInt is Info for a field that must be an integer.
func (s *Server) InfoInt(field string) int64 {
	s.tb.Helper()
	n, err := strconv.ParseInt(s.Info(field), 10, 64)
	if err != nil {
		s.tb.Fatalf("redistest: %s: INFO %s: %v", s.Addr, field, err)
	}
	return n
}

func parseInfoField(info, field string) string {
	for line := range strings.Lines(info) {
		if value, ok := strings.CutPrefix(line, field+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func (s *Server) queryString(args ...string) string {
	s.tb.Helper()
	text, err := s.Do(args...).ToString()
	if err != nil {
		s.tb.Fatalf("redistest: %s: %q: %v", s.Addr, args, err)
	}
	return strings.TrimPrefix(text, "txt:") // the RESP3 verbatim string prefix
}

// sendCommand uses the server's private Unix socket, which needs no TLS and cannot reach
// another test's server.
func (s *Server) sendCommand(args []string) (rueidis.RedisResult, error) {
	client, err := rueidis.NewClient(rueidis.ClientOption{
		InitAddress: []string{s.Addr},
		DialCtxFn: func(ctx context.Context, _ string, dialer *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", s.getPath(socketFile))
		},
		Password:            s.Password,
		Dialer:              net.Dialer{Timeout: testutil.WaitTimeout},
		ConnWriteTimeout:    testutil.WaitTimeout,
		ForceSingleClient:   true,
		DisableCache:        true,
		DisableRetry:        true,
		ClientSetInfo:       rueidis.DisableClientSetInfo,
		PipelineMultiplex:   -1,
		RingScaleEachConn:   1,
		ReadBufferEachConn:  4096,
		WriteBufferEachConn: 4096,
	})
	if client != nil { // With ForceSingleClient, NewClient returns a client even on error.
		defer client.Close()
	}
	if err != nil {
		return rueidis.RedisResult{}, err
	}
	// The test's context is already cancelled when cleanup functions send commands.
	ctx, cancel := context.WithTimeout(context.Background(), testutil.WaitTimeout)
	defer cancel()
	result := client.Do(ctx, client.B().Arbitrary(args[0]).Args(args[1:]...).Build())
	return result, result.Error()
}
