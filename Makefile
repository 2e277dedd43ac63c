GOLANGCI_LINT_VERSION := v2.16.0

TOOLS := $(CURDIR)/.tools
# Debian installs nginx in /usr/sbin, which is not on a non-root user's PATH.
export PATH := $(PATH):/usr/sbin:$(TOOLS)/bin:$(TOOLS)/conda/bin

# The benchmarks, the web framework tests and the h2spec test are separate modules, so
# that the libraries they use are not dependencies of Weir.
MODULES := . $(patsubst %/go.mod,%,$(wildcard bench/go.mod test/*/go.mod))

# The race detector needs a C compiler on every platform except macOS.
TEST_PROGRAMS := redis-server curl nginx node $(if $(filter Darwin,$(shell uname -s)),,gcc)
# No single package manager provides all of these programs. Only CI fails if one is missing.
OPTIONAL_PROGRAMS := traefik caddy chromium nghttp h2load

# The OpenAI and Anthropic SDKs, which an integration test runs.
LLM_CLIENTS := test/integration/testdata/llmclients

# in-modules runs the command $(1) in every module, and fails if any run fails.
in-modules = status=0; for module in $(MODULES); do \
	echo "$$module: $(1)"; (cd $$module && $(1)) || status=1; done; exit $$status

.PHONY: build release test bench soak memory lint lint-dashboard vet

build:
	go build -buildvcs=auto -o bin/weir ./cmd/weir

release:
	scripts/release

# Under the race detector, the first gateway test named below is shortened and the
# second is skipped, so both also run without it.
test: $(LLM_CLIENTS)/node_modules/.package-lock.json
	@scripts/install-missing $(TEST_PROGRAMS)
	@scripts/install-missing $(OPTIONAL_PROGRAMS) || { [ -z "$$CI" ] && echo "Skipping the tests that require the missing programs."; }
	@$(call in-modules,CGO_ENABLED=1 go test -race ./...)
	go test -run '^(TestLargeBodiesUseBoundedMemory|TestForwardingDoesNotAllocate)$$' ./internal/frontend/gateway

$(LLM_CLIENTS)/node_modules/.package-lock.json: $(LLM_CLIENTS)/package-lock.json
	@scripts/install-missing npm
	cd $(LLM_CLIENTS) && npm ci --ignore-scripts --no-audit --no-fund

# ARGS takes the flags listed in bench/README.md. If a peer cannot be installed,
# only that peer's runs are invalid.
bench: build
	@scripts/install-missing redis-server wrk h2load
	-@scripts/install-missing nginx traefik nginx-lua
	@cd bench && go run . $(value ARGS)

SOAK ?= 10m
soak: build
	@scripts/install-missing redis-server
	@cd bench && go run . -soak $(SOAK)

memory: build
	go test -count=1 -v ./test/memory -weir $(CURDIR)/bin/weir

lint: vet lint-dashboard .tools/golangci-lint-$(GOLANGCI_LINT_VERSION)
	@$(call in-modules,'$(TOOLS)/bin/golangci-lint' run ./...)

# Node.js is needed only for linting and tests, not to build Weir.
lint-dashboard:
	@scripts/install-missing npm
	cd internal/server/dashboard && npm ci --no-audit --no-fund && npm run lint

vet:
	@$(call in-modules,go vet ./...)

# The stamp file's name includes the version, so that changing it reinstalls the tool.
.tools/golangci-lint-$(GOLANGCI_LINT_VERSION):
	GOBIN='$(TOOLS)/bin' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)
	@rm -f .tools/golangci-lint-*
	@touch $@
