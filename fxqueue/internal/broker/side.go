package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// minSideBytes is the smallest size that a side stream is made with.
const minSideBytes = 64 << 10

// SideStream is a stream that the queue keeps for itself, beside the app's own. Apps share
// it, so it must have as many replicas as any stream that any of them consumes.
type SideStream struct {
	// Config is what it is made with, unless the app has declared a stream of that name.
	Config jetstream.StreamConfig
	// Source is the consumed stream that it is needed for just now.
	Source string
	// BytesIfRequired is its size in an account that demands one, or less if the account is small.
	BytesIfRequired int64
}

// ErrMissing marks a denial that came after the stream was found not to exist.
// After any other denial the stream may well be there.
var ErrMissing = errors.New("is missing")

// sides is what the link knows of the side streams' replicas.
type sides struct {
	sources []string      // the consumed streams; set by Open
	found   chan struct{} // tells watchReplicas of a new name

	mu        sync.Mutex
	names     map[string]bool   // of the side streams in use
	shortfall map[string]string // by source
}

// EnsureSide makes a side stream if it is missing. From then on the link raises
// its replicas if need be, and changes nothing else.
func (a API) EnsureSide(ctx context.Context, side SideStream) (jetstream.Stream, error) {
	name := side.Config.Name
	stream, err := a.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		if stream, err = a.createSide(ctx, side); IsDenied(err) {
			err = fmt.Errorf("stream %q %w: create it with the subject %[1]s.>, or let us: %[3]w", name, ErrMissing, err)
		}
	}
	s := &a.link.sides
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.names[name] {
		s.names[name] = true
		wait.Signal(s.found)
	}
	return stream, err
}

func (a API) createSide(ctx context.Context, side SideStream) (jetstream.Stream, error) {
	config := side.Config
	if declared, ok := a.link.declared(config.Name); ok {
		return a.create(ctx, declared)
	}
	source, err := a.Stream(ctx, side.Source)
	if err != nil {
		return nil, err
	}
	config.Replicas = source.CachedInfo().Config.Replicas
	for _, replicas := range a.link.sourceReplicas(ctx) {
		config.Replicas = max(config.Replicas, replicas)
	}
	stream, err := a.create(ctx, config)
	if !HasCode(err, codeMaxBytesRequired) {
		return stream, err
	}
	// The server sets MaxBytes aside at once, so leave most of the account to the app's own streams.
	config.MaxBytes = side.BytesIfRequired
	for limit := a.link.AccountLimit(ctx, config); limit > 0 && config.MaxBytes > max(limit/8, minSideBytes); {
		config.MaxBytes /= 2
	}
	for ; ; config.MaxBytes /= 2 {
		stream, err = a.create(ctx, config)
		if config.MaxBytes <= minSideBytes || !isFull(err) && !HasCode(err, codeMaxBytesTooLarge) {
			return stream, err
		}
	}
}

// AccountLimit returns the storage that the account allows each replica of such a
// stream. It is not positive if there is no limit, or if we cannot tell.
func (l *Link) AccountLimit(ctx context.Context, stream jetstream.StreamConfig) int64 {
	account, err := call(ctx, l.API(Policy{}), func(ctx context.Context) (*jetstream.AccountInfo, error) { return l.js.AccountInfo(ctx) }, apiSubject("INFO"))
	if err != nil {
		return 0
	}
	// A tier's limit counts one replica, and an account's counts them all.
	limits, copies := account.Limits, int64(max(stream.Replicas, 1))
	if tier, tiered := account.Tiers[fmt.Sprint("R", copies)]; tiered {
		limits, copies = tier.Limits, 1
	}
	if stream.Storage == jetstream.MemoryStorage {
		return limits.MaxMemory / copies
	}
	return limits.MaxStore / copies
}

// sourceReplicas returns the replicas of each consumed stream that answers.
func (l *Link) sourceReplicas(ctx context.Context) map[string]int {
	replicas := map[string]int{}
	for _, name := range l.sides.sources {
		if stream, err := l.API(Policy{}).Stream(ctx, name); err == nil {
			replicas[name] = stream.CachedInfo().Config.Replicas
		}
	}
	return replicas
}

// Shortfall says why a side stream has fewer replicas than a consumed one, or is empty. It makes no call.
func (l *Link) Shortfall(source string) string {
	l.sides.mu.Lock()
	defer l.sides.mu.Unlock()
	return l.sides.shortfall[source]
}

// watchReplicas keeps the side streams as replicated as the consumed ones, until ctx ends. It
// looks again now and then, since operators raise streams, and other apps make side streams anew.
func (l *Link) watchReplicas(ctx context.Context) {
	s := &l.sides
	for {
		select {
		case <-s.found:
		case <-time.After(l.config.Timers.WatchReplicas):
		case <-ctx.Done():
			return
		}
		s.mu.Lock()
		names, was := slices.Sorted(maps.Keys(s.names)), s.shortfall
		s.mu.Unlock()
		if len(names) == 0 {
			continue
		}
		now := l.raiseReplicas(ctx, names, was)
		if ctx.Err() != nil {
			return
		}
		s.mu.Lock()
		s.shortfall = now
		s.mu.Unlock()
		for _, source := range s.sources {
			if now[source] != "" && was[source] == "" {
				l.log.Warn("dead letters or their history have fewer replicas than their source", zap.String("stream", source), zap.String("reason", now[source]))
			} else if now[source] == "" && was[source] != "" {
				l.log.Info("dead letters and their history have enough replicas again", zap.String("stream", source))
			}
		}
	}
}

// raiseReplicas returns, by source, why a side stream could not be given as many.
// Where a stream does not answer, what was found before still stands.
func (l *Link) raiseReplicas(ctx context.Context, names []string, before map[string]string) (shortfall map[string]string) {
	sources := l.sourceReplicas(ctx)
	wanted := slices.Max(slices.AppendSeq([]int{1}, maps.Values(sources)))
	shortfall = map[string]string{}
	for source, reason := range before {
		if sources[source] == 0 {
			shortfall[source] = reason
		}
	}
	if wanted == 1 {
		return shortfall
	}
	for _, name := range names {
		has, err := l.raise(ctx, name, wanted)
		for source, replicas := range sources {
			if has == 0 && Transient(err) {
				shortfall[source] = cmp.Or(shortfall[source], before[source])
			} else if has > 0 && has < replicas {
				shortfall[source] = cmp.Or(shortfall[source], fmt.Sprintf("stream %q has %d replicas, and %q has %d: %v", name, has, source, replicas, err))
			}
		}
	}
	return shortfall
}

// raise gives a stream at least that many replicas. It returns how many it has then, or zero if it cannot tell.
func (l *Link) raise(ctx context.Context, name string, wanted int) (has int, err error) {
	stream, err := l.API(Policy{}).Stream(ctx, name)
	if err != nil {
		return 0, err
	}
	config := stream.CachedInfo().Config
	if has = config.Replicas; has >= wanted {
		return has, nil
	}
	if _, declared := l.declared(name); declared {
		return has, errors.New("the app declares it: raise its Replicas, and set Stream.Update")
	}
	config.Replicas = wanted
	update := func(ctx context.Context) (jetstream.Stream, error) { return l.js.UpdateStream(ctx, config) }
	if _, err = call(ctx, l.API(Policy{}), update, apiSubject("STREAM.UPDATE", name)); err != nil {
		return has, err
	}
	l.log.Info("raised a stream's replicas", zap.String("stream", name), zap.Int("replicas", wanted))
	return wanted, nil
}
