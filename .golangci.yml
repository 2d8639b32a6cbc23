version: "2"

run:
  timeout: 10m
  allow-serial-runners: true

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

linters:
  default: standard
  enable:
    - asciicheck
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exptostd
    - gocheckcompilerdirectives
    - gocritic
    - godox
    - intrange
    - mirror
    - nilerr
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - sloglint
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign

  exclusions:
    presets:
      - std-error-handling # Close, Flush, printing and the like

  settings:
    gocritic:
      disabled-checks:
        - ifElseChain
    govet:
      enable:
        - nilness
        - unusedwrite
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: blank-imports
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,testing.TB"
        - name: context-keys-type
        - name: dot-imports
        - name: error-return
        - name: errorf
        - name: exported
          arguments: [disableStutteringCheck]
        - name: indent-error-flow
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: superfluous-else
        - name: time-naming
        - name: unreachable-code
        - name: var-declaration

    # Imports point one way. Only the command line, and tests, pick a back end or a transport.
    #
    #   shunt (the module's root) -> internal/load -> internal/launch, and generate
    #   server, batch -> openai, anthropic -> generate -> chat, tokenizer, grammar
    #                                                  -> engine -> models -> ep -> ops <- cpu, cuda
    #                                                                      -> weights
    #
    #   within engine:  the leader -> supervisor -> runner -> protocol -> plan -> kvcache
    #                              -> sched, eplb ----------> protocol
    #
    # Each rule denies the whole module and then allows what lies downstream. A final $ leaves out subpackages.
    depguard:
      rules:
        server:
          files: ["${base-path}/server/**", "!$test"]
          list-mode: lax
          deny: &module
            - pkg: github.com/shunt/shunt
              desc: imports point one way, as drawn in .golangci.yml
          allow:
            - github.com/shunt/shunt/server
            - github.com/shunt/shunt/internal/budget$
            - github.com/shunt/shunt/openai
            - github.com/shunt/shunt/anthropic
            - github.com/shunt/shunt/generate
            - github.com/shunt/shunt/engine$
        shunt:
          files: ["${base-path}/*.go", "${base-path}/internal/load/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/chat$
            - github.com/shunt/shunt/generate$
            - github.com/shunt/shunt/internal/load$
            - github.com/shunt/shunt/internal/launch$
            - github.com/shunt/shunt/engine$
            - github.com/shunt/shunt/models$
        batch:
          files: ["${base-path}/batch/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/batch
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/openai
            - github.com/shunt/shunt/anthropic
            - github.com/shunt/shunt/generate
            - github.com/shunt/shunt/engine$
        formats:
          files: ["${base-path}/openai/**", "${base-path}/anthropic/**", "${base-path}/internal/wire/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/wire$
            - github.com/shunt/shunt/generate
            - github.com/shunt/shunt/chat$
            - github.com/shunt/shunt/engine$
        generate:
          files: ["${base-path}/generate/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/generate
            - github.com/shunt/shunt/chat
            - github.com/shunt/shunt/tokenizer
            - github.com/shunt/shunt/grammar
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/internal/budget$
            - github.com/shunt/shunt/engine$
        text:
          files: ["${base-path}/chat/**", "${base-path}/tokenizer/**", "${base-path}/grammar/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/chat
            - github.com/shunt/shunt/tokenizer
            - github.com/shunt/shunt/grammar
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/internal/wordpattern$
        engine:
          files: ["${base-path}/engine/*.go", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/engine/internal
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/tokenizer$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ep/balance$
            - github.com/shunt/shunt/ops$
        supervisor:
          files: ["${base-path}/engine/internal/supervisor/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/tier$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/engine/internal/runner$
            - github.com/shunt/shunt/engine/internal/protocol$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ep/balance$
            - github.com/shunt/shunt/weights$
            - github.com/shunt/shunt/ops$
        runner:
          files: ["${base-path}/engine/internal/runner/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/tier$
            - github.com/shunt/shunt/engine/internal/protocol$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/weights$
            - github.com/shunt/shunt/ops$
        sched:
          files: ["${base-path}/engine/internal/sched/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/protocol$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/ops$
        eplb:
          files: ["${base-path}/engine/internal/eplb/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/protocol$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ep/balance$
        overlap:
          files: ["${base-path}/engine/internal/overlap/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/protocol$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/models$
        protocol:
          files: ["${base-path}/engine/internal/protocol/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/tier$
            - github.com/shunt/shunt/engine/internal/plan$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ops$
        plan:
          files: ["${base-path}/engine/internal/plan/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ep/balance$
            - github.com/shunt/shunt/ops$
        tier:
          files: ["${base-path}/engine/internal/tier/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/internal/hostmemory$
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ops$
        keeper:
          files: ["${base-path}/engine/internal/keeper/**", "${base-path}/engine/internal/transfer/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/transfer$
            - github.com/shunt/shunt/engine/internal/tier$
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/internal/cluster/pinned$
            - github.com/shunt/shunt/internal/rdma$
            - github.com/shunt/shunt/internal/verbs$
            - github.com/shunt/shunt/models$
        kvevents:
          files: ["${base-path}/engine/internal/kvevents/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine/internal/kvcache$
            - github.com/shunt/shunt/ops$
        kvcache:
          files: ["${base-path}/engine/internal/kvcache/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/models$
            - github.com/shunt/shunt/ops$
        models:
          files: ["${base-path}/models/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/models
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/weights$
            - github.com/shunt/shunt/internal/gguf$
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/ops$
        ep:
          files: ["${base-path}/ep/*.go", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/ep/internal
            - github.com/shunt/shunt/ops$
        transports:
          files: ["${base-path}/ep/*/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/ep
            - github.com/shunt/shunt/ops
            - github.com/shunt/shunt/cuda
            - github.com/shunt/shunt/internal/dl
            - github.com/shunt/shunt/internal/cluster/pinned
            - github.com/shunt/shunt/internal/host$
            - github.com/shunt/shunt/internal/rdma$
            - github.com/shunt/shunt/internal/verbs$
        weights:
          files: ["${base-path}/weights/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/weights
            - github.com/shunt/shunt/internal/gguf$
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/ops$
        ops:
          files: ["${base-path}/ops/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/ops
            - github.com/shunt/shunt/internal/host
        cpu:
          files: ["${base-path}/cpu/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/cpu
            - github.com/shunt/shunt/ops
            - github.com/shunt/shunt/internal/host
        cuda:
          files: ["${base-path}/cuda/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/cuda
            - github.com/shunt/shunt/internal/dl
            - github.com/shunt/shunt/internal/hostmemory$
            - github.com/shunt/shunt/ops
        doctor:
          files: ["${base-path}/internal/doctor/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/engine$
            - github.com/shunt/shunt/ep
            - github.com/shunt/shunt/ops
            - github.com/shunt/shunt/cuda$
            - github.com/shunt/shunt/internal/launch$
            - github.com/shunt/shunt/internal/inventory$
            - github.com/shunt/shunt/internal/dl$
        inventory:
          files: ["${base-path}/internal/inventory/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/inventory
            - github.com/shunt/shunt/internal/dl$
            - github.com/shunt/shunt/internal/rdma$
            - github.com/shunt/shunt/internal/verbs$
            - github.com/shunt/shunt/ep
            - github.com/shunt/shunt/ops
            - github.com/shunt/shunt/cuda$
        launch:
          files: ["${base-path}/internal/launch/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/launch
            - github.com/shunt/shunt/internal/hostmemory$
            - github.com/shunt/shunt/internal/cluster
            - github.com/shunt/shunt/internal/inventory$
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/engine$
            - github.com/shunt/shunt/models
            - github.com/shunt/shunt/weights
            - github.com/shunt/shunt/ep$
            - github.com/shunt/shunt/ep/peer$
            - github.com/shunt/shunt/ops$
            - github.com/shunt/shunt/cpu$
            - github.com/shunt/shunt/cuda$
        logqueue:
          files: ["${base-path}/internal/logqueue/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/logqueue$
        modeldir:
          files: ["${base-path}/internal/modeldir/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/modeldir$
            - github.com/shunt/shunt/internal/gguf$
        gguf:
          files: ["${base-path}/internal/gguf/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/wordpattern$
            - github.com/shunt/shunt/ops$
        dl:
          files: ["${base-path}/internal/dl/**", "!$test"]
          list-mode: lax
          deny: *module
          allow:
            - github.com/shunt/shunt/internal/dl$
