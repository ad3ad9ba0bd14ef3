package fxhealth

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// Check is a dependency that readiness watches. Provide it with [AsCheck].
type Check struct {
	// Name is shown in the ready probe's answer, so it should hold no secret.
	Name string
	// Run returns nil if the dependency is usable. Its error is logged and never
	// served. Two runs of one check never overlap, even if one ignores its context.
	Run func(context.Context) error
	// Optional checks are shown and never fail readiness.
	Optional bool

	// These override the fields of the same names in [Options]. Zero takes the option.
	Interval, Timeout, MaxAge          time.Duration
	FailureThreshold, SuccessThreshold int
}

func (c Check) withDefaults(o Options) Check {
	c.Interval = cmp.Or(c.Interval, o.Interval)
	c.Timeout = cmp.Or(c.Timeout, o.Timeout)
	c.FailureThreshold = cmp.Or(c.FailureThreshold, o.FailureThreshold)
	c.SuccessThreshold = cmp.Or(c.SuccessThreshold, o.SuccessThreshold)
	c.MaxAge = cmp.Or(c.MaxAge, o.MaxAge, time.Duration(c.FailureThreshold)*(c.Interval+c.Timeout))
	return c
}

func (c Check) validateTiming() error {
	const interval, timeout = "the Interval (HEALTH_INTERVAL)", "the Timeout (HEALTH_TIMEOUT)"
	switch err := cmp.Or(settings.CheckUnit(interval, c.Interval), settings.CheckUnit(timeout, c.Timeout)); {
	case err != nil:
		return err
	case c.Interval < 0:
		return fmt.Errorf("%s is %v: use a positive duration", interval, c.Interval)
	case c.Timeout < 0:
		return fmt.Errorf("%s is %v: use a positive duration", timeout, c.Timeout)
	case c.FailureThreshold < 1:
		return fmt.Errorf("the FailureThreshold (HEALTH_FAILURE_THRESHOLD) is %d: use 1 or more", c.FailureThreshold)
	case c.SuccessThreshold < 1:
		return fmt.Errorf("the SuccessThreshold (HEALTH_SUCCESS_THRESHOLD) is %d: use 1 or more", c.SuccessThreshold)
	case c.MaxAge > 0 && c.MaxAge <= c.Interval:
		return fmt.Errorf("the MaxAge (HEALTH_MAX_AGE) is %v, so a pass would expire before the next run: use more than the Interval of %v", c.MaxAge, c.Interval)
	}
	return nil
}
