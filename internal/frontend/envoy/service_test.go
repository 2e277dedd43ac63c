package envoy

import (
	"context"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
)

func TestCancelledCallMakesNoFurtherDecision(t *testing.T) {
	files := loadConfig(t, config.Envoy{}, "domain: edge\ndescriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 9}}]")
	for name, c := range map[string]struct {
		config      *Config
		descriptors string // each descriptor needs a separate decision
	}{
		"policy": {nil, "user=a | user=b"},
		"files":  {files, "user=a | user=a"},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		store := weir.NewMemoryStore(weir.MemoryOptions{Clock: func() time.Time {
			cancel() // the store reads the clock during the first decision
			return time.Now()
		}})
		s := newService("attributes: {user: {}}\nlimits: {api: {key: user, rate: 9/day}}", c.config, store)
		if err := s.ShouldRateLimit(ctx, parseRequest(c.descriptors), newReply()); status.Code(err) != codes.Unavailable {
			t.Errorf("%s: error = %v, expected code Unavailable", name, err)
		}
	}
}
