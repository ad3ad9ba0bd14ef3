package serve

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/fxgrace/fxgrace/internal/event"
)

func TestStreamsAreToldAndEndedInTurns(t *testing.T) {
	for streams, want := range map[int]string{1: "told 0s to 0s, over 5s to 5s", 11: "told 0s to 200ms, over 4.8s to 5s", 10_000: "told 0s to 2.49s, over 2.51s to 5s"} {
		synctest.Test(t, func(t *testing.T) {
			s, began := NewStreams(t.Context(), DefaultTimers()), time.Now()
			told, over := make(chan time.Duration, streams), make(chan time.Duration, streams)
			for range streams {
				turn := s.Turn()
				turn.Join()
				go func() {
					<-turn.Leave
					told <- time.Since(began)
					<-turn.Over.Done()
					over <- time.Since(began)
				}()
			}
			s.SendAway(5 * time.Second)
			span := func(times chan time.Duration) string {
				var all []time.Duration
				for range streams {
					all = append(all, (<-times).Round(10*time.Millisecond))
				}
				return fmt.Sprint(slices.Min(all), " to ", slices.Max(all))
			}
			if got := fmt.Sprint("told ", span(told), ", over ", span(over)); got != want || s.Staying() {
				t.Errorf("%d streams were %s, want %s", streams, got, want)
			}
		})
	}
}

func TestAStreamThatCameBackStaysUntilTheNextSending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewStreams(t.Context(), DefaultTimers())
		s.SendAway(time.Second)
		back := s.Turn()
		back.Join()
		if time.Sleep(time.Minute); event.Fired(back.Leave) || !s.Staying() {
			t.Error("it was sent away by the sending before it")
		}
		s.Close(time.Second)
		<-back.Over.Done()
		last := s.Turn()
		if <-last.Over.Done(); !event.Fired(back.Leave) || !event.Fired(last.Leave) {
			t.Error("a stream was not told by Close")
		}
	})
}

// returner is a client that comes back for as long as it is routed here.
type returner struct {
	began     time.Time
	routed    time.Duration
	connected bool
	sentAway  []time.Duration
}

func (c *returner) Staying() bool { return c.connected }
func (*returner) Expected() bool  { return false }

func (c *returner) SendAway() {
	if since := time.Since(c.began); c.connected {
		c.sentAway, c.connected = append(c.sentAway, since), since < c.routed
	}
}

func TestOutlast(t *testing.T) {
	for want, client := range map[string]returner{
		"[] and done at 0s":                {},
		"[0s] and done at 1s":              {connected: true},
		"[0s 1s 2s] and done at 3s":        {connected: true, routed: 2 * time.Second},
		"[0s 1s 2s 4s 8s] and done at 10s": {connected: true, routed: time.Hour},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
			defer cancel()
			client.began = time.Now()
			new(Routing).Outlast(ctx, client.began.Add(-5*time.Second), time.Second, DefaultTimers(), &client)
			if got := fmt.Sprint(client.sentAway, " and done at ", time.Since(client.began)); got != want {
				t.Errorf("it was sent away at %s, want %s", got, want)
			}
		})
	}
}
