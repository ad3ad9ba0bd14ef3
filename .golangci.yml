version: "2"

linters:
  default: none
  enable:
    - bodyclose
    - depguard
    - errcheck
    - errorlint
    - govet
    - ineffassign
    - misspell
    - modernize
    - nolintlint
    - revive
    - staticcheck
    - unconvert
    - unparam
    - unused
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # Each list is all that a package may import. Test helpers and commands,
      # which live in folders below, are not bound by it.
      rules:
        helpers:
          list-mode: strict
          files: ["**/internal/event/*.go", "**/internal/frames/*.go", "**/internal/fxerror/*.go", "**/internal/limiter/*.go", "**/internal/redact/*.go", "**/internal/settings/*.go", "**/internal/socket/*.go", "**/internal/stacks/*.go", "**/internal/usercode/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - github.com/caarlos0/env/v11
            - github.com/coreos/go-systemd/v22
            - golang.org/x/sys/unix
        wiring:
          list-mode: strict
          files: ["**/internal/wiring/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - github.com/fxgrace/fxgrace/internal/settings$
        logging:
          list-mode: strict
          files: ["**/internal/logging/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - go.opentelemetry.io/otel/trace
            - github.com/fxgrace/fxgrace/internal/redact
            - github.com/fxgrace/fxgrace/internal/usercode
        fxdrain:
          list-mode: strict
          files: ["**/fxdrain/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - github.com/coreos/go-systemd/v22
            - github.com/fxgrace/fxgrace/internal/
        fxfatal:
          list-mode: strict
          files: ["**/fxfatal/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
        fxhealth:
          list-mode: strict
          files: ["**/fxhealth/*.go", "**/fxhealth/sqlcheck/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
        fxhttp:
          list-mode: strict
          files: ["**/fxhttp/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
            - github.com/fxgrace/fxgrace/fxhttp/internal/
        fxhttp-exchange:
          list-mode: strict
          files: ["**/fxhttp/internal/exchange/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/fxgrace/fxgrace/internal/event$
            - github.com/fxgrace/fxgrace/internal/limiter$
            - github.com/fxgrace/fxgrace/internal/redact$
            - github.com/fxgrace/fxgrace/internal/serve$
            - github.com/fxgrace/fxgrace/internal/usercode$
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhttp/internal/conns$
            - github.com/fxgrace/fxgrace/fxhttp/internal/expiring$
            - github.com/fxgrace/fxgrace/fxhttp/internal/headers$
        fxhttp-leaves:
          list-mode: strict
          files: ["**/fxhttp/internal/expiring/*.go", "**/fxhttp/internal/headers/*.go", "!$test"]
          allow:
            - $gostd
        fxhttp-conns:
          list-mode: strict
          files: ["**/fxhttp/internal/conns/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/fxgrace/fxgrace/internal/event$
            - github.com/fxgrace/fxgrace/internal/frames$
            - github.com/fxgrace/fxgrace/internal/redact$
            - github.com/fxgrace/fxgrace/internal/serve$
            - github.com/fxgrace/fxgrace/internal/socket$
            - github.com/fxgrace/fxgrace/internal/usercode$
        serve:
          list-mode: strict
          files: ["**/internal/serve/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - github.com/fxgrace/fxgrace/internal/event$
            - github.com/fxgrace/fxgrace/internal/limiter$
            - github.com/fxgrace/fxgrace/internal/socket$
            - github.com/fxgrace/fxgrace/internal/stacks$
            - github.com/fxgrace/fxgrace/internal/usercode$
        fxgrpc:
          list-mode: strict
          files: ["**/fxgrpc/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - golang.org/x/sys/unix
            - google.golang.org/grpc
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
        meters:
          list-mode: strict
          files: ["**/internal/meters/*.go", "!$test"]
          allow:
            - go.uber.org/fx
            - go.opentelemetry.io/otel/metric
        fxops:
          list-mode: strict
          files: ["**/fxops/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/sdk/metric
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
            - github.com/fxgrace/fxgrace/fxhttp$
            - github.com/fxgrace/fxgrace/fxops/internal/
        fxops-exposition:
          list-mode: strict
          files: ["**/fxops/internal/exposition/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/prometheus/otlptranslator
            - github.com/prometheus/procfs
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/sdk/metric/metricdata
        fxqueue:
          list-mode: strict
          files: ["**/fxqueue/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/nats-io/nuid
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/propagation
            - go.opentelemetry.io/otel/trace
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
            - github.com/fxgrace/fxgrace/fxqueue/internal/
        fxqueue-consume:
          list-mode: strict
          files: ["**/fxqueue/internal/consume/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
            - github.com/fxgrace/fxgrace/fxqueue/internal/blame$
            - github.com/fxgrace/fxgrace/fxqueue/internal/broker$
            - github.com/fxgrace/fxgrace/fxqueue/internal/handle$
            - github.com/fxgrace/fxgrace/fxqueue/internal/history$
            - github.com/fxgrace/fxgrace/fxqueue/internal/letters$
            - github.com/fxgrace/fxgrace/fxqueue/internal/pull$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-pull:
          list-mode: strict
          files: ["**/fxqueue/internal/pull/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxqueue/internal/durable$
            - github.com/fxgrace/fxgrace/fxqueue/internal/broker$
            - github.com/fxgrace/fxgrace/fxqueue/internal/ledger$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-durable:
          list-mode: strict
          files: ["**/fxqueue/internal/durable/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxqueue/internal/broker$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-blame:
          list-mode: strict
          files: ["**/fxqueue/internal/blame/*.go", "!$test"]
          allow:
            - $gostd
        fxqueue-history:
          list-mode: strict
          files: ["**/fxqueue/internal/history/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxqueue/internal/blame$
            - github.com/fxgrace/fxgrace/fxqueue/internal/broker$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-letters:
          list-mode: strict
          files: ["**/fxqueue/internal/letters/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/nats-io/nuid
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxqueue/internal/broker$
            - github.com/fxgrace/fxgrace/fxqueue/internal/handle$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-handle:
          list-mode: strict
          files: ["**/fxqueue/internal/handle/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - go.opentelemetry.io/otel/attribute
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/propagation
            - go.opentelemetry.io/otel/trace
            - go.opentelemetry.io/otel/codes
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-broker:
          list-mode: strict
          files: ["**/fxqueue/internal/broker/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/zap
            - github.com/nats-io/nats.go
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxqueue/internal/subject$
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-ledger:
          list-mode: strict
          files: ["**/fxqueue/internal/ledger/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/fxgrace/fxgrace/fxqueue/internal/wait$
        fxqueue-subject:
          list-mode: strict
          files: ["**/fxqueue/internal/subject/*.go", "!$test"]
          allow:
            - $gostd
            - github.com/nats-io/nats.go
        fxqueue-wait:
          list-mode: strict
          files: ["**/fxqueue/internal/wait/*.go", "!$test"]
          allow:
            - $gostd
        outbox:
          list-mode: strict
          files: ["**/fxqueue/outbox/*.go", "!$test"]
          allow:
            - $gostd
            - go.uber.org/fx
            - go.uber.org/zap
            - go.opentelemetry.io/otel/metric
            - go.opentelemetry.io/otel/propagation
            - github.com/nats-io/nats.go
            - github.com/nats-io/nuid
            - github.com/fxgrace/fxgrace/internal/
            - github.com/fxgrace/fxgrace/fxdrain$
            - github.com/fxgrace/fxgrace/fxhealth$
            - github.com/fxgrace/fxgrace/fxqueue$
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  allow-parallel-runners: true
