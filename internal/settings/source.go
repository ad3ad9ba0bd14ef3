package settings

import (
	"fmt"
	"reflect"
	"strings"

	"go.uber.org/zap"
)

// Source is [FromEnv] and [Warn] for options that have waits: fields tagged
// zero:"ok", whose zero is no wait and not the default. fx.Replace skips the
// constructor of the options, so it turns every wait off without saying so. A
// Source notices, because its Read was never called.
//
// Each app has its own: fx.Provide(settings.NewSource[Options]).
type Source[T any] struct{ read bool }

// NewSource returns a Source that has not been read.
func NewSource[T any]() *Source[T] { return new(Source[T]) }

// Read is [FromEnv]. Call it from the constructor of the options.
func (s *Source[T]) Read(defaults T) (T, error) {
	s.read = true
	return FromEnv(defaults)
}

// Warn is [Warn], and also names the waits that are off because options were
// replaced whole. Call it with the options that the module was finally given.
func (s *Source[T]) Warn(log *zap.Logger, options T) {
	Warn(log, options)
	if s.read {
		return
	}
	var off []string
	for field, value := range reflect.ValueOf(options).Fields() {
		if isWait(field) && value.IsZero() {
			off = append(off, field.Name+" is off")
		}
	}
	if off != nil {
		log.Warn(fmt.Sprintf("%s, so a stop can fail requests: %T was replaced whole, without its defaults and variables; "+
			"set each wait, or change single fields with fx.Decorate", strings.Join(off, ", "), options))
	}
}

func isWait(field reflect.StructField) bool { return field.Tag.Get("zero") == "ok" }
