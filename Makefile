RELEASE := $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' deploy/helm/Chart.yaml)
COMMIT = $(shell git describe --always --dirty --exclude '*' 2>/dev/null || echo devel)
# A source archive has its version in a file.
VERSION ?= $(shell cat VERSION 2>/dev/null || echo $(RELEASE)+$(COMMIT))
GO_BUILD = CGO_ENABLED=0 go build -trimpath -tags nri_no_wasm,grpcnotrace -ldflags '-s -w -X main.version=$(VERSION)'
NODE_PROGRAMS = ./cmd/rdma-cm-plugin ./cmd/rdma-cm-plugin-cni ./cmd/rdma-cm-plugin-controller
PRELOAD = librdma-cm-preload.so
GATE = cmservice/internal/gate/bpf
GOLANGCI_LINT = go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0
FUZZTIME ?= 10m
ARCHES ?= amd64 arm64
# The kubectl plugin's.
SYSTEMS ?= linux darwin
HELM ?= helm

.PHONY: help build kubectl-rdma demo test generate lint soak fuzz lab hardware-test e2e bench image need-helm dist keep-release clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' Makefile

build: bin/$(PRELOAD) ## Build the program, the CNI plugin alone, the controller and the preload library into bin/
	$(GO_BUILD) -o bin/ $(NODE_PROGRAMS)

kubectl-rdma: ## Build the kubectl plugin into bin/, on Linux or macOS
	$(GO_BUILD) -o bin/ ./cmd/kubectl-rdma

bin/$(PRELOAD): $(wildcard preload/*.[ch]) preload/build.sh
	preload/build.sh $@

demo: ## Connect pods across two nodes made of namespaces; needs only Go
	$(GO_BUILD) -o bin/ ./cmd/rdma-cm-plugin
	@bin/rdma-cm-plugin demo

test: ## Run the tests, and list those that were skipped; needs Go and a C compiler
	go tool gotestsum --format-hide-empty-pkg --raw-command -- test/run.sh $(ARGS)

generate: ## Compile the gate's BPF programs anew; needs what test/lab/install.sh installs
	$(GATE)/generate.sh

lint: ## Run the linters, and check that the BPF programs match their source; needs the same
	$(GOLANGCI_LINT) run
	go vet -tags verbs,lab,kubernetes,bench,hardware ./...
	shellcheck -x .ci/run deploy/*.sh preload/*.sh test/*.sh test/*/*.sh test/lab/init $(GATE)/*.sh
	$(GATE)/check.sh

soak: ## Run both simulations for long, and the long chaos test
	go test -timeout 0 ./cep -run Simulation -histories 1000000
	go test -timeout 0 ./cmservice/internal/sim -run Simulation -histories 20000
	go test -timeout 0 -count 1 -v ./test/system -run Chaos -long

fuzz: ## Run every fuzz target for FUZZTIME
	@for package in $$(go list ./...); do for target in $$(go test -list '^Fuzz' $$package | grep ^Fuzz); do \
		echo $$target; go test $$package -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) || exit; done; done

lab: ## Test against the kernel's CM and real VFs in an emulated guest; installs QEMU
	test/lab/install.sh
	test/lab/rdma-core.sh
	go test -tags lab,verbs -count 1 -timeout 90m -v ./test/lab $(ARGS)

hardware-test: ## Test on this machine's own adapter, as root: make hardware-test PF=ib0
	go test -tags hardware,verbs -count 1 -v ./test/hardware -pf '$(PF)' $(ARGS)

e2e: ## Install the chart on real clusters whose nodes are lab guests
	test/lab/install.sh
	test/kubernetes/install.sh
	@# The image needs the cross compiler that the lab installs.
	$(MAKE) image
	go mod download
	go test -tags kubernetes -count 1 -timeout 60m -v ./test/kubernetes $(ARGS)

# A failure must get past tee.
bench: SHELL = bash -o pipefail
bench: ## Run every comparison of docs/performance.md, and end with a table of the main ones
	test/lab/install.sh
	test/lab/rdma-core.sh
	go test -run '^$$' -bench . -benchmem ./cep
	go test -run '^$$' -bench . -benchtime 5x ./internal/kubectl
	$(MAKE) e2e ARGS='-run Scale -scale'
	mkdir -p bin
	go test -tags bench -count 1 -timeout 60m -v ./test/bench $(ARGS) | tee bin/bench.log
	go test -tags lab,verbs -count 1 -timeout 90m -v ./test/lab -run Compare -compare | tee -a bin/bench.log
	@test/bench/table.sh bin/bench.log

image: ## Build the amd64 and arm64 image as an OCI archive, without Docker
	for arch in $(ARCHES); do GOARCH=$$arch $(GO_BUILD) -o dist/$$arch/ $(NODE_PROGRAMS) || exit; done
	CC=x86_64-linux-gnu-gcc preload/build.sh dist/amd64/$(PRELOAD)
	CC=aarch64-linux-gnu-gcc preload/build.sh dist/arm64/$(PRELOAD)
	go run ./deploy/image -tag $(RELEASE) -o dist/rdma-cm-plugin-image.tar $(addprefix dist/,$(ARCHES))

need-helm:
	@command -v $(HELM) >/dev/null || { echo 'make dist needs Helm to pack the chart: install it, or give its path as HELM=' >&2; exit 1; }

dist: need-helm image ## Make all that a release ships in dist/release; needs Helm too
	for system in $(SYSTEMS); do for arch in $(ARCHES); do \
		GOOS=$$system GOARCH=$$arch $(GO_BUILD) -o dist/kubectl/$$system-$$arch/ ./cmd/kubectl-rdma || exit; done; done
	RELEASE=$(RELEASE) VERSION=$(VERSION) ARCHES='$(ARCHES)' SYSTEMS='$(SYSTEMS)' HELM=$(HELM) deploy/dist.sh

keep-release: ## Keep a state folder as a released commit writes it: make keep-release RELEASED=e3f44b9
	@test -n '$(RELEASED)' || { echo 'name the released commit: make keep-release RELEASED=COMMIT' >&2; exit 1; }
	commit=$$(git rev-parse --verify --short=7 '$(RELEASED)^{commit}') && \
		RDMA_CM_KEEP_RELEASE=$$commit go test -count 1 ./test/release -run StoredState

clean: ## Remove bin/ and dist/
	rm -rf bin dist
