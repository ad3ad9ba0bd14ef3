package fxqueue_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/fx"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/internal/testbroker"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// tripwire dials links that break once: at the first ping after the client has
// written the marker. They lose that ping, and close after the silence.
type tripwire struct {
	marker         string
	silence        time.Duration
	armed, tripped atomic.Bool
}

func (w *tripwire) use(o *fxqueue.Options) {
	o.Connect = []nats.Option{nats.SetCustomDialer(w), nats.ReconnectWait(time.Millisecond), nats.ReconnectJitter(0, 0)}
}

func (w *tripwire) Dial(network, addr string) (net.Conn, error) {
	conn, err := net.Dial(network, addr)
	if err != nil {
		return nil, err
	}
	return wired{conn, w}, nil
}

type wired struct {
	net.Conn
	wire *tripwire
}

func (c wired) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte(c.wire.marker)) {
		c.wire.armed.Store(true)
	}
	if c.wire.armed.Load() && bytes.HasSuffix(p, []byte("PING\r\n")) && c.wire.tripped.CompareAndSwap(false, true) {
		time.AfterFunc(c.wire.silence, func() { _ = c.Close() })
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestALinkThatBreaksAsASubscriptionOpensDoesNotFailTheStart(t *testing.T) {
	s, b := setup(t)
	wire := &tripwire{marker: "SUB quotes."}
	a := start(t, s.URL(), options(wire.use), subscribe(quotes(succeed)))
	if _, err := b.Conn().Request("quotes.tea", nil, testkit.Patience); err != nil || !wire.tripped.Load() {
		t.Errorf("the request gave %v, and the link broke: %v", err, wire.tripped.Load())
	}
	a.stop()
}

func TestALinkThatBreaksAsTheConnectionClosesIsReported(t *testing.T) {
	t.Parallel()
	// Just past the 2 s after which other calls ask again, and get an answer on the new link.
	for name, silence := range map[string]time.Duration{"at once": 0, "after a silence": 2040 * time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			s, _ := setup(t)
			wire := &tripwire{marker: "PUB goodbye", silence: silence}
			a := start(t, s.URL(), options(wire.use), fx.Invoke(func(lc fx.Lifecycle, c *fxqueue.Client) {
				lc.Append(fx.StopHook(func(context.Context) error { return c.Conn().Publish("goodbye", nil) }))
			}))
			wantError(t, a.Stop(context.Background()), "the last writes may not have reached NATS")
		})
	}
}

// A health check's ping can be buffered just as the link breaks.
func TestABufferedPingIsNotALostWrite(t *testing.T) {
	t.Parallel()
	for name, publish := range map[string]bool{"a ping": false, "the shortest publish": true} {
		t.Run(name, func(t *testing.T) {
			s, _ := setup(t)
			// No health module, whose own pings could be buffered too.
			var client *fxqueue.Client
			app := fx.New(fx.NopLogger, fxdrain.Module, fxqueue.Module, draintest.Option, deadline(time.Second),
				fx.Supply(zap.NewNop(), testbroker.URL(s.URL())), fx.Populate(&client))
			ok(app.Start(t.Context()))
			s.Stop()
			testkit.Until(t, "the link is down", client.Conn().IsReconnecting)
			if publish {
				ok(client.Conn().Publish("a", nil))
			} else {
				wantError(t, client.Conn().FlushTimeout(time.Millisecond), "timeout")
			}
			if err := app.Stop(context.Background()); (err != nil) != publish {
				t.Errorf("the stop gave %v", err)
			}
		})
	}
}

// pingHook dials links that hold back the next answer to a ping until onPong returns.
type pingHook struct{ onPong atomic.Pointer[func()] }

func (h *pingHook) Dial(network, addr string) (net.Conn, error) {
	conn, err := net.Dial(network, addr)
	if err != nil {
		return nil, err
	}
	return hooked{conn, h}, nil
}

type hooked struct {
	net.Conn
	hook *pingHook
}

func (c hooked) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if bytes.Contains(p[:n], []byte("PONG\r\n")) {
		if call := c.hook.onPong.Swap(nil); call != nil {
			(*call)()
		}
	}
	return n, err
}

// inTheLastFlush stops an app, and calls publish while the connection's last ping is unanswered.
func inTheLastFlush(t *testing.T, timeout time.Duration, publish func(*fxqueue.Client, *observer.ObservedLogs)) (stopErr error) {
	s, b := setup(t)
	must(b.Conn().SubscribeSync("unanswered"))
	ok(b.Conn().FlushTimeout(testkit.Patience))
	hook, g := &pingHook{}, newGate(t)
	core, logs := observer.New(zap.ErrorLevel)
	// No health module, so that the flush sends the only ping.
	var client *fxqueue.Client
	app := fx.New(fx.NopLogger, fxdrain.Module, fxqueue.Module, draintest.Option, deadline(testkit.Patience),
		fx.Supply(zap.New(core), testbroker.URL(s.URL())), fx.Populate(&client),
		options(func(o *fxqueue.Options) {
			o.Connect, o.PublishTimeout = []nats.Option{nats.SetCustomDialer(hook)}, timeout
		}))
	ok(app.Start(t.Context()))
	hook.onPong.Store(new(func() { _ = g.then(succeed)(t.Context(), nil) }))
	stopped := usercode.Go(func() error { return app.Stop(context.Background()) })
	testkit.Receive(t, g.entered)
	publish(client, logs)
	g.open()
	return testkit.Receive(t, stopped)
}

func TestAPublishDuringTheLastFlushIsRefused(t *testing.T) {
	ok(inTheLastFlush(t, time.Second, func(client *fxqueue.Client, _ *observer.ObservedLogs) {
		_, asyncErr := client.PublishAsync(t.Context(), order)
		_, err := client.Publish(t.Context(), order)
		if !errors.Is(asyncErr, nats.ErrConnectionClosed) || !errors.Is(err, nats.ErrConnectionClosed) {
			t.Errorf("PublishAsync gave %v, and Publish %v", asyncErr, err)
		}
	}))
}

// The app's own calls on Client.JetStream cannot be refused.
func TestAPublishThatFailsDuringTheLastFlushFailsTheStop(t *testing.T) {
	wantError(t, inTheLastFlush(t, time.Millisecond, func(client *fxqueue.Client, logs *observer.ObservedLogs) {
		must(client.JetStream().PublishAsync("nowhere", nil))
		testkit.Until(t, "the publish fails", func() bool { return logs.FilterMessage("an asynchronous publish failed").Len() > 0 })
	}), "1 publishes")
}

func TestAPublishThatTheLastFlushLeavesUnconfirmedFailsTheStop(t *testing.T) {
	wantError(t, inTheLastFlush(t, time.Hour, func(client *fxqueue.Client, _ *observer.ObservedLogs) {
		must(client.JetStream().PublishAsync("unanswered", nil))
	}), "1 publishes")
}
