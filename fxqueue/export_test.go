package fxqueue

// Timers lets a test supply the internal packages' waits, as a *Timers.
type Timers = timers

// DefaultTimers returns those of a real app.
func DefaultTimers() Timers { return defaultTimers() }

// AssumeFastHandlers has each consumer pull as far ahead as it ever does, until
// its next handler returns. On a busy machine no real handler is sure to be that fast.
func (c *Client) AssumeFastHandlers() {
	for _, d := range c.durables {
		for range 300 { // which brings any average down to a few nanoseconds
			d.Feed.RecordPace(0)
		}
	}
}
