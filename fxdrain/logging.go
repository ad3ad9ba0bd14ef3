package fxdrain

import (
	"context"
	"log/slog"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/internal/logging"
)

// LogFields derives fields, such as a request ID, from the context of a request
// or a message. If the app provides one, the modules add its result to their
// records about that request or message.
type LogFields func(context.Context) []zap.Field

// Logging finds the app's logger for a module. Take it as a parameter, or as a
// field of an fx.In struct.
type Logging struct {
	fx.In

	// fx fills these with what the app provides. Each may be nil, so use [Logging.Logger].
	Zap    *zap.Logger  `optional:"true"`
	Slog   *slog.Logger `optional:"true"`
	Fields LogFields    `optional:"true"`
}

// Logger returns a logger with the module's name. It writes to the app's zap
// logger, or else to its slog logger, or else as JSON to standard error. A panic in the
// app's logger costs the record and nothing else, so log from any goroutine.
func (l Logging) Logger(module string) *zap.Logger {
	log := l.Zap
	switch {
	case log != nil:
	case l.Slog != nil:
		log = logging.FromSlog(l.Slog)
	default:
		log = logging.Production()
	}
	return logging.For(log, module, l.Fields)
}

// LogContext marks a record as being about the request or message of ctx. A
// logger from [Logging] replaces it with trace_id, span_id and the app's
// [LogFields], and passes ctx to a slog handler. Other loggers ignore it.
func LogContext(ctx context.Context) zap.Field { return logging.Context(ctx) }
