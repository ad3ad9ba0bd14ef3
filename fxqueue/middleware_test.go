package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func newMiddleware(name string, order int, around func(context.Context, *fxqueue.Message, fxqueue.HandlerFunc) error) fxqueue.Middleware {
	return fxqueue.Middleware{Name: name, Order: order, Wrap: func(next fxqueue.HandlerFunc) fxqueue.HandlerFunc {
		return func(ctx context.Context, m *fxqueue.Message) error { return around(ctx, m, next) }
	}}
}

// use contributes m from a module of its own.
func use(m fxqueue.Middleware) fx.Option {
	return fx.Module(m.Name, fx.Provide(fxqueue.AsMiddleware(func() fxqueue.Middleware { return m })))
}

func appending(name string, order int) fxqueue.Middleware {
	return newMiddleware(name, order, func(ctx context.Context, m *fxqueue.Message, next fxqueue.HandlerFunc) error {
		m.Data = append(m.Data, name...)
		return next(ctx, m)
	})
}

func TestMiddlewareRunsInOrderAndKnowsTheOrigin(t *testing.T) {
	s, b := setup(t)
	type seen struct {
		data   string
		origin fxqueue.Origin
	}
	runs := make(chan seen, 3)
	note := func(ctx context.Context, m *fxqueue.Message) error {
		runs <- seen{string(m.Data), fxqueue.OriginOf(ctx)}
		if fxqueue.OriginOf(ctx).Replay {
			return nil
		}
		return reject(ctx, m)
	}
	a := start(t, s.URL(), use(appending("c", 10)), use(appending("a", -1)), use(appending("b", 0)), consume(billing(note)), subscribe(quotes(note)))
	b.send(1)
	b.awaitSettled()
	ok(testkit.Receive(t, a.replayingAll()))
	ok(b.Conn().Publish("quotes.tea", []byte("0")))

	published := must(must(b.Stream(t.Context(), "ORDERS")).GetMsg(t.Context(), 1)).Time.UTC()
	for _, want := range []fxqueue.Origin{
		{Stream: "ORDERS", Consumer: "billing", Published: published},
		{Stream: "ORDERS", Consumer: "billing", Published: published, Replay: true},
		{Subscription: "quotes.*", Queue: "quoters"},
	} {
		if got := testkit.Receive(t, runs); got != (seen{"0abc", want}) {
			t.Errorf("got %+v\nwant %+v", got, want)
		}
	}
	if got := fxqueue.OriginOf(t.Context()); got != (fxqueue.Origin{}) {
		t.Errorf("outside a handler the origin is %+v", got)
	}
}

func TestMiddlewareTellsFailuresApartAndDecidesTheOutcome(t *testing.T) {
	s, b := setup(t)
	b.send(4)
	kinds := make(chan string, 4)
	forgive := newMiddleware("forgive", 0, func(ctx context.Context, m *fxqueue.Message, next fxqueue.HandlerFunc) error {
		err := next(ctx, m)
		delay, _ := fxqueue.RetryDelayOf(err)
		value, stack, _ := fxqueue.PanicOf(err)
		kinds <- fmt.Sprint(fxqueue.IsPermanent(err), " ", delay, " ", value, " ", len(stack) > 0)
		return nil
	})
	start(t, s.URL(), use(forgive), consume(billing(func(_ context.Context, m *fxqueue.Message) error {
		switch m.Sequence {
		case 1:
			return fmt.Errorf("wrapped: %w", fxqueue.Permanent(errDeclined))
		case 2:
			return fxqueue.RetryAfter(errDeclined, time.Hour)
		case 3:
			panic("boom")
		}
		return errDeclined
	})))
	for _, want := range []string{"true 0s <nil> false", "false 1h0m0s <nil> false", "false 0s boom true", "false 0s <nil> false"} {
		if got := testkit.Receive(t, kinds); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	if b.awaitSettled(); b.stream("DEAD_LETTERS").State.Msgs != 0 {
		t.Error("a forgiven message became a letter")
	}
}

func TestARequestIsAnsweredOnlyOnceMiddlewareAgrees(t *testing.T) {
	s, b := setup(t)
	commit := newMiddleware("commit", 0, func(ctx context.Context, m *fxqueue.Message, next fxqueue.HandlerFunc) error {
		if err := next(ctx, m); err != nil || m.Subject == "quotes.tea" {
			return err
		}
		return errors.New("the commit failed")
	})
	start(t, s.URL(), use(commit), subscribe(fxqueue.Subscription{
		Subject: "quotes.*", Handle: func(context.Context, *fxqueue.Message) ([]byte, error) { return []byte("3.50"), nil },
	}))
	for subject, want := range map[string]string{"quotes.tea": "3.50", "quotes.coffee": "500"} {
		if reply := must(b.Conn().Request(subject, nil, testkit.Patience)); string(reply.Data)+reply.Header.Get("Nats-Service-Error-Code") != want {
			t.Errorf("%s gave %q %v", subject, reply.Data, reply.Header)
		}
	}
}

func TestRecordsCarryWhatMiddlewarePutsInTheContext(t *testing.T) {
	s, b := setup(t)
	b.send(1)
	type key struct{}
	identify := newMiddleware("identify", 0, func(ctx context.Context, m *fxqueue.Message, next fxqueue.HandlerFunc) error {
		return next(context.WithValue(ctx, key{}, "request-7"), m)
	})
	fields := fxdrain.LogFields(func(ctx context.Context) []zap.Field { return []zap.Field{zap.Any("request", ctx.Value(key{}))} })
	a := start(t, s.URL(), use(identify), fx.Supply(fields), consume(billing(reject)))
	a.wantLogged("is now a dead letter", "request", "request-7")
	wantError(t, testkit.Receive(t, a.replayingAll()), "card declined")
	a.wantLogged("a replayed message failed", "request", "request-7")
}

func TestMistakesInMiddlewareFailTheStart(t *testing.T) {
	t.Parallel()
	nobody := natstest.NewProxy(t, "").URL()
	for want, mistake := range map[string]fx.Option{
		`"a" and "b" both have Order 1`: fx.Options(use(appending("b", 1)), use(appending("a", 1))),
		"has no Name":                   use(appending("", 1)),
		"has no Wrap":                   use(fxqueue.Middleware{Name: "a"}),
		`"a" returned a nil handler`:    use(fxqueue.Middleware{Name: "a", Wrap: func(fxqueue.HandlerFunc) fxqueue.HandlerFunc { return nil }}),
		"fx.Private hides the":          fx.Module("auth", fx.Provide(fx.Private, fxqueue.AsMiddleware(func() fxqueue.Middleware { return appending("a", 1) }))),
		"in fxqueue.AsMiddleware":       fx.Supply(appending("a", 1)),
	} {
		wantError(t, newApp(t, nobody, consume(billing(succeed)), mistake).Err(), want)
	}
}

func TestAMarkKeepsItsCauseAndMakesNoErrorOfNil(t *testing.T) {
	for _, marked := range []error{fxqueue.Permanent(errDeclined), fxqueue.RetryAfter(errDeclined, time.Hour)} {
		if !errors.Is(fmt.Errorf("wrapped: %w", marked), errDeclined) || marked.Error() != errDeclined.Error() {
			t.Errorf("%#v hides its cause", marked)
		}
	}
	if fxqueue.Permanent(nil) != nil || fxqueue.RetryAfter(nil, time.Hour) != nil {
		t.Error("a mark makes an error of nil")
	}
}
