package integration

import (
	"encoding/json"
	"testing"

	route "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	filter "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ratelimit/v3"
	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/weir/weir/internal/testutil"
)

// These tests do not run Envoy, so its configuration is validated against its API.
func TestDocumentedEnvoyConfigIsValid(t *testing.T) {
	var parts [2]map[string]any
	for i, text := range readCodeBlocks(t, "integrations.md", "yaml envoy") {
		testutil.Must(0, yaml.Unmarshal([]byte(text), &parts[i]))
	}
	decodeInto := func(value any, destination proto.Message) {
		if err := protojson.Unmarshal(testutil.Must(json.Marshal(value)), destination); err != nil {
			t.Fatal(err)
		}
	}
	var (
		typedConfig anypb.Any
		config      filter.RateLimit
		host        route.VirtualHost
	)
	decodeInto(parts[0]["typed_config"], &typedConfig)
	testutil.Must(0, typedConfig.UnmarshalTo(&config))
	decodeInto(parts[1], &host)
	host.Name, host.Domains = "app", []string{"*"}
	for _, err := range []error{config.ValidateAll(), host.ValidateAll()} {
		if err != nil {
			t.Error(err)
		}
	}
}
