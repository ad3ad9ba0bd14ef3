package logging

import (
	"fmt"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// brokenCore panics in one of its methods.
type brokenCore string

func (c brokenCore) call(method string) {
	if string(c) == method {
		panic(method)
	}
}

func (c brokenCore) Enabled(zapcore.Level) bool             { c.call("Enabled"); return true }
func (c brokenCore) With([]zap.Field) zapcore.Core          { c.call("With"); return c }
func (c brokenCore) Write(zapcore.Entry, []zap.Field) error { c.call("Write"); return nil }
func (c brokenCore) Sync() error                            { c.call("Sync"); return nil }

func (c brokenCore) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	c.call("Check")
	return checked.AddCore(e, c)
}

func TestAPanicAnywhereInTheAppsLoggerShowsOnlyInSync(t *testing.T) {
	for _, method := range []string{"Enabled", "With", "Check", "Write", "Sync"} {
		log := For(zap.New(brokenCore(method)), "mine", nil)
		log.With(zap.Int("n", 1)).Info("lost")
		if err := log.Sync(); fmt.Sprint(err) != "panic: "+method {
			t.Errorf("%s: Sync returned %v", method, err)
		}
	}
}
