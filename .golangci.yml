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
    staticcheck:
      dot-import-whitelist: [github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness]
    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: var-naming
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
          files: ["**/cmservice/internal/pod/*.go", "**/cmservice/internal/session/*.go", "**/cmservice/internal/session/*/*.go", "**/cmservice/internal/ucma/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/discovery/*.go", "!$test"]
          deny:
            - {pkg: os, desc: the core does no I/O}
            - {pkg: net$, desc: the core does no I/O}
            - {pkg: sync, desc: the core has no locks}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/netns, desc: the core does no I/O}
            - {pkg: github.com/vishvananda/netlink, desc: the core does no I/O}
        below-the-agent:
          files: ["**/cmservice/internal/**/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice$, desc: it is above}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/worker, desc: only cmservice starts workers}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/api, desc: only cmservice serves the API}
        below-the-core:
          files: ["**/cmservice/internal/session/*.go", "**/cmservice/internal/session/*/*.go", "**/cmservice/internal/ucma/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/discovery/*.go", "**/cmservice/internal/fabric/*.go", "**/cmservice/internal/kernelcm/*.go", "**/cmservice/internal/resolver/*.go", "**/cmservice/internal/budget/*.go", "**/cmservice/internal/journal/*.go", "**/cmservice/internal/ucmabi/*.go", "**/cmservice/internal/qos/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod, desc: it is above}
        below-the-sessions:
          files: ["**/cmservice/internal/ucma/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/discovery/*.go", "**/cmservice/internal/fabric/*.go", "**/cmservice/internal/kernelcm/*.go", "**/cmservice/internal/resolver/*.go", "**/cmservice/internal/budget/*.go", "**/cmservice/internal/journal/*.go", "**/cmservice/internal/ucmabi/*.go", "**/cmservice/internal/qos/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/session, desc: it is above}
        apart-from-librdmacm:
          files: ["**/cmservice/internal/session/*.go", "**/cmservice/internal/session/native/*.go", "**/cmservice/internal/ports/*.go", "**/cmservice/internal/discovery/*.go", "**/cmservice/internal/fabric/*.go", "**/cmservice/internal/kernelcm/*.go", "**/cmservice/internal/resolver/*.go", "**/cmservice/internal/budget/*.go", "**/cmservice/internal/journal/*.go", "**/cmservice/internal/ucmabi/*.go", "**/cmservice/internal/qos/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/ucma$, desc: only the core and its librdmacm session know it}
            - {pkg: github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/fabric, desc: only the core and above know it}
        leaves:
          files: ["**/gsi/mad/*.go", "**/netns/*.go", "!$test"]
          deny:
            - {pkg: github.com/rdma-cm-plugin, desc: these import nothing of ours}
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
