version: "2"
run:
  build-tags: [verbs, lab, kubernetes, bench, hardware]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, gocritic, misspell, nilerr, nolintlint, revive, unconvert]
  settings:
    errcheck:
      exclude-functions: [golang.org/x/sys/unix.Close, golang.org/x/sys/unix.Munmap]
    gocritic:
      # The first two misread cgo and examples; the third is taste.
      disabled-checks: [dupSubExpr, exitAfterDefer, ifElseChain]
    misspell:
      ignore-rules: [exportfs]
    staticcheck:
      dot-import-whitelist: [github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness]
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        # QPs are queue pairs, and not queries a second.
        - {name: var-naming, arguments: [[QPS], []]}
        - name: context-as-argument
        - name: unused-parameter
    # Imports point one way; docs/architecture.md has the picture.
    depguard:
      rules:
        pure:
          files: ["**/cep/*.go", "!$test"]
          deny:
            - {pkg: os, desc: cep does no I/O}
            - {pkg: sync, desc: cep has no locks}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/netns, desc: cep does no I/O}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/gsi$, desc: cep does no I/O}
        core:
          files: ["**/cmservice/internal/access/*.go", "**/cmservice/internal/pod/*.go", "**/cmservice/internal/session/*.go", "**/cmservice/internal/session/*/*.go", "**/cmservice/internal/ucma/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/carrier/*.go", "**/cmservice/internal/carrier/*/*.go", "**/cmservice/internal/history/*.go", "**/cmservice/internal/tunnel/*.go", "!$test"]
          deny:
            - {pkg: os, desc: the core does no I/O}
            - {pkg: net$, desc: the core does no I/O}
            - {pkg: sync, desc: the core has no locks}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/netns, desc: the core does no I/O}
            - {pkg: github.com/vishvananda/netlink, desc: the core does no I/O}
        # Each of the agent's packages may import only those of the others that its rule lists.
        cmservice:
          files: ["**/cmservice/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/audit
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate$
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/quarantine
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker
          deny: &rest-of-the-agent
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice, desc: docs/architecture.md has no such edge}
        standin:
          files: ["**/cmservice/standin/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker
          deny: *rest-of-the-agent
        api:
          files: ["**/cmservice/internal/api/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod
          deny: *rest-of-the-agent
        worker:
          files: ["**/cmservice/internal/worker/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/audit
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/datapath
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/flows
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver
          deny: *rest-of-the-agent
        pod:
          files: ["**/cmservice/internal/pod/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/budget
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier$
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma$
          deny: *rest-of-the-agent
        carrier:
          files: ["**/cmservice/internal/carrier/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/bridge
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/carrier/discovery
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm
          deny: *rest-of-the-agent
        bridge:
          files: ["**/cmservice/internal/carrier/bridge/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm
          deny: *rest-of-the-agent
        flows:
          files: ["**/cmservice/internal/flows/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/evidence
          deny: *rest-of-the-agent
        datapath:
          files: ["**/cmservice/internal/datapath/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/history
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner
          deny: *rest-of-the-agent
        native:
          files: ["**/cmservice/internal/session/native/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session$
          deny: *rest-of-the-agent
        queued:
          files: ["**/cmservice/internal/session/queued/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session$
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma$
          deny: *rest-of-the-agent
        retired:
          files: ["**/cmservice/internal/session/retired/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session$
          deny: *rest-of-the-agent
        session:
          files: ["**/cmservice/internal/session/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
          deny: *rest-of-the-agent
        ucma:
          files: ["**/cmservice/internal/ucma/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/journal
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ports
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/resolver
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi
          deny: *rest-of-the-agent
        fabric:
          files: ["**/cmservice/internal/fabric/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/kernelcm
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/tunnel
          deny: *rest-of-the-agent
        kernelcm:
          files: ["**/cmservice/internal/kernelcm/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucmabi
          deny: *rest-of-the-agent
        resolver:
          files: ["**/cmservice/internal/resolver/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qos
          deny: *rest-of-the-agent
        gate:
          files: ["**/cmservice/internal/gate/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/bpf
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/stop
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/gate/subnet
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner
          deny: *rest-of-the-agent
        stop:
          files: ["**/cmservice/internal/gate/stop/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/qpowner
          deny: *rest-of-the-agent
        bpf-and-subnet:
          files: ["**/cmservice/internal/gate/bpf/*.go", "**/cmservice/internal/gate/subnet/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/access
          deny: *rest-of-the-agent
        agent-leaves:
          files: ["**/cmservice/internal/access/*.go", "**/cmservice/internal/qpowner/*.go", "**/cmservice/internal/quarantine/*.go", "**/cmservice/internal/audit/*.go", "**/cmservice/internal/history/*.go", "**/cmservice/internal/evidence/*.go", "**/cmservice/internal/borrow/*.go", "**/cmservice/internal/budget/*.go", "**/cmservice/internal/carrier/discovery/*.go", "**/cmservice/internal/journal/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/qos/*.go", "**/cmservice/internal/tunnel/*.go", "**/cmservice/internal/ucmabi/*.go", "!$test"]
          deny: *rest-of-the-agent
        leaves:
          files: ["**/gsi/mad/*.go", "**/netns/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin, desc: these import nothing of ours}
        no-credentials:
          files: ["**/*.go", "!**/internal/controller/**", "!**/internal/kubectl/**", "!**/cmd/kubectl-rdma/**", "!$test"]
          deny:
            - {pkg: k8s.io/client-go, desc: only the controller and the kubectl plugin speak to the Kubernetes API}
        outside-the-agent:
          files: ["**/client/**/*.go", "**/client/*.go", "**/plugin/*.go", "**/plugin/cni/*.go", "**/gsi/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cep, desc: only the agent runs the state machine}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice, desc: talk to the agent over its sockets}
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
