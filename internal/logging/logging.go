// Package logging builds the modules' loggers on top of the app's. The app keeps its
// format, level and sampling. The modules' records gain the fields of their request
// or message, and a panic in the app's logger never reaches the module that logged.
//
// It does not protect against a logger that blocks. A caller that must go on logs
// from a goroutine that it can give up on.
package logging

import (
	"context"
	"os"
	"sync"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// Production is the logger of an app that provides none.
var Production = sync.OnceValue(func() *zap.Logger {
	encoder := zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), zap.InfoLevel), zap.AddCaller())
})

// For names log for a module, guards it against panics, and makes it expand the
// field made by [Context]. appFields may be nil.
func For(log *zap.Logger, module string, appFields func(context.Context) []zap.Field) *zap.Logger {
	return log.Named(module).WithOptions(
		// The stack of our log call says nothing. Records that need a stack bring their own.
		zap.AddStacktrace(zapcore.InvalidLevel),
		zap.WrapCore(func(app zapcore.Core) zapcore.Core { return moduleCore{app, appFields, new(guard)} }),
	)
}

// moduleCore stands between a module and the app's core. It makes every call to
// the app's core through its guard.
type moduleCore struct {
	app       zapcore.Core
	appFields func(context.Context) []zap.Field
	guard     *guard // shared with the cores that With makes
}

func (c moduleCore) Enabled(level zapcore.Level) (enabled bool) {
	c.guard.run(func() { enabled = c.app.Enabled(level) })
	return enabled
}

// With leaves the fields out if the app's core panics on them.
func (c moduleCore) With(fields []zap.Field) zapcore.Core {
	c.guard.run(func() { c.app = c.app.With(expand(fields, c.appFields)) })
	return c
}

// Check leaves the decision to the app's core, which may sample, or send each
// level to another place.
func (c moduleCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	var accepted *zapcore.CheckedEntry
	if c.guard.run(func() { accepted = c.app.Check(entry, nil) }); accepted == nil {
		return checked
	}
	return checked.AddCore(entry, acceptedRecord{c, accepted})
}

func (c moduleCore) Write(entry zapcore.Entry, fields []zap.Field) (err error) {
	c.guard.run(func() { err = c.app.Write(entry, expand(fields, c.appFields)) })
	return err
}

// Sync fails once the app's core has panicked, since a record was lost then.
func (c moduleCore) Sync() (err error) {
	c.guard.run(func() { err = c.app.Sync() })
	if crash := c.guard.first.Load(); crash != nil {
		return crash
	}
	return err
}

// acceptedRecord writes one record to those of the app's cores that accepted it.
type acceptedRecord struct {
	moduleCore
	accepted *zapcore.CheckedEntry
}

func (r acceptedRecord) Write(entry zapcore.Entry, fields []zap.Field) error {
	r.accepted.Entry = entry // it has gained its caller since Check
	r.accepted.ErrorOutput = zapcore.Lock(os.Stderr)
	r.guard.run(func() { r.accepted.Write(expand(fields, r.appFields)...) })
	return nil
}
