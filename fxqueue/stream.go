package fxqueue

import (
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Stream declares a stream. It is made if it is missing, at start and whenever
// it vanishes later. Provide it with [AsStream].
type Stream struct {
	// Config needs at least a Name, and usually Subjects.
	Config jetstream.StreamConfig
	// Update applies Config to an existing stream at start. Without it, the
	// stream keeps the settings that its operator gave it, and the start fails
	// if it would not store one of Config's subjects.
	Update bool
}

func validateStreams(streams []Stream) error {
	var errs []error
	seen := map[string]bool{}
	for _, s := range streams {
		errs = append(errs, subject.CheckName("Stream.Config.Name", s.Config.Name), settings.CheckUnits("Stream", s))
		if seen[s.Config.Name] {
			errs = append(errs, fmt.Errorf("stream %q is declared twice: remove one", s.Config.Name))
		}
		seen[s.Config.Name] = true
	}
	return errors.Join(errs...)
}

func subjectsOf(streams []Stream) (all []string) {
	for _, s := range streams {
		all = append(all, s.Config.Subjects...)
	}
	return all
}
