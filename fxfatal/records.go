package fxfatal

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/fxgrace/fxgrace/fxhealth"
)

// record is how the runs of one call of [Supervisor.Every] have gone.
type record struct {
	failed, failedInARow atomic.Int64
	hung                 atomic.Bool
}

// standing sums up the records of one name: all their failures, and the worst of their states.
type standing struct {
	failed, failedInARow int64
	hung                 bool
}

func (s standing) String() string {
	switch {
	case s.hung:
		return "hung"
	case s.failedInARow > 0:
		return "failing"
	}
	return "ok"
}

// records shows the state of periodic work in the ready probe and in metrics. It never
// fails readiness, since taking every replica out would mend no job. The zero value is ready.
type records struct {
	mu     sync.Mutex
	byName map[string][]*record
	probes *fxhealth.Probes // nil until the app is built, or without fxhealth
}

func (rs *records) add(name string) *record {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byName == nil {
		rs.byName = map[string][]*record{}
	}
	r := &record{}
	rs.byName[name] = append(rs.byName[name], r)
	rs.addDetailLocked(name)
	return r
}

func (rs *records) showIn(probes *fxhealth.Probes) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.probes = probes
	for name := range rs.byName {
		rs.addDetailLocked(name)
	}
}

func (rs *records) addDetailLocked(name string) {
	if rs.probes != nil {
		rs.probes.AddDetail("periodic "+name, func() string { return rs.standing(name).String() })
	}
}

func (rs *records) names() []string {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return slices.Collect(maps.Keys(rs.byName))
}

func (rs *records) standing(name string) (s standing) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.byName[name] {
		s = standing{s.failed + r.failed.Load(), max(s.failedInARow, r.failedInARow.Load()), s.hung || r.hung.Load()}
	}
	return s
}

func (rs *records) observe(meters metric.MeterProvider) error {
	meter := meters.Meter("github.com/fxgrace/fxgrace/fxfatal")
	each := func(value func(standing) int64) metric.Int64ObservableOption {
		return metric.WithInt64Callback(func(_ context.Context, o metric.Int64Observer) error {
			for _, name := range rs.names() {
				o.Observe(value(rs.standing(name)), metric.WithAttributes(attribute.String("name", name)))
			}
			return nil
		})
	}
	_, failedErr := meter.Int64ObservableCounter("fxgrace.periodic.failed", metric.WithDescription("Periodic runs that returned an error."),
		each(func(s standing) int64 { return s.failed }))
	_, inARowErr := meter.Int64ObservableGauge("fxgrace.periodic.failures_in_a_row", metric.WithDescription("Failed runs since the last that succeeded."),
		each(func(s standing) int64 { return s.failedInARow }))
	_, hungErr := meter.Int64ObservableGauge("fxgrace.periodic.hung", metric.WithDescription("1 while a run has outlasted three periods, else 0."),
		each(func(s standing) int64 {
			if s.hung {
				return 1
			}
			return 0
		}))
	return errors.Join(failedErr, inARowErr, hungErr)
}
