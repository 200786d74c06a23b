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
