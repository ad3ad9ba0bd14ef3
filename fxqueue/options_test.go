package fxqueue_test

import (
	"reflect"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/natstest"
)

// fromEnv builds an app and never starts it, so nothing is dialled.
func fromEnv() (o fxqueue.Options, err error) {
	err = fx.New(fx.NopLogger, fxdrain.Module, fxqueue.Module, fx.Populate(&o)).Err()
	return o, err
}

func TestEnvironment(t *testing.T) {
	t.Setenv("NATS_URL", "")
	want := must(fromEnv())
	if want.URL != "nats://127.0.0.1:4222" || want.MaxAttempts != 10 {
		t.Errorf("the defaults are %+v", want)
	}
	t.Setenv("NATS_PORT", "tcp://127.0.0.1:1") // as Kubernetes injects it
	t.Setenv("QUEUE_RETRY_DELAY", " 2s ")
	want.RetryDelay = 2 * time.Second
	if got := must(fromEnv()); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	t.Setenv("QUEUE_HANDLER_TIMEOUT", "30")
	_, err := fromEnv()
	wantError(t, err, "QUEUE_HANDLER_TIMEOUT=30s")
}

func TestMistakesAreNamedBeforeAnythingIsDialled(t *testing.T) {
	t.Parallel()
	nobody := natstest.NewProxy(t, "")
	with := func(change func(*fxqueue.Consumer)) fx.Option {
		c := billing(succeed)
		change(&c)
		return consume(c)
	}
	url := func(url string) fx.Option { return options(func(o *fxqueue.Options) { o.URL = url }) }
	for _, test := range []struct {
		want    string
		mistake fx.Option
	}{
		{"NATS_URL): URL number 1", url("nats://app:" + secret + "%zz@" + nobody.Addr())},
		{"NATS_URL): URL number 2", url(nobody.URL() + ",nats://app:1/" + secret + "@" + nobody.Addr())},
		{"NATS_URL): URL number 3", url("nats://" + secret + ",and,more@" + nobody.Addr())}, // a token with commas
		{"names no broker", url(" , ")},
		{"QUEUE_RETRY_DELAY", options(func(o *fxqueue.Options) { o.RetryDelay = -1 })},
		{"QUEUE_DEAD_LETTER_STREAM", options(func(o *fxqueue.Options) { o.DeadLetterStream = "dead.letters" })},
		{"NATS_CREDS", options(func(o *fxqueue.Options) { o.CredentialsFile = "testdata/missing" })},
		{"NATS_CA", options(func(o *fxqueue.Options) { o.CAFile = "testdata/missing" })},
		{"NATS_KEY", options(func(o *fxqueue.Options) { o.CertFile = "testdata/missing" })},
		{"Consumer.Name", with(func(c *fxqueue.Consumer) { c.Name = "a.b" })},
		{"Consumer.Stream", with(func(c *fxqueue.Consumer) { c.Stream = "" })},
		{"Consumer.Workers", with(func(c *fxqueue.Consumer) { c.Workers = -1 })},
		{"Consumer.Timeout", with(func(c *fxqueue.Consumer) { c.Timeout = 30 })},
		{"Consumer.RetryDelay", with(func(c *fxqueue.Consumer) { c.RetryDelay = 30 })},
		{"Consumer.Config.AckWait", with(func(c *fxqueue.Consumer) { c.Config.AckWait = 30 })},
		{"Subscription.Timeout", subscribe(fxqueue.Subscription{Subject: "a", Handle: quotes(succeed).Handle, Timeout: 30})},
		{"Stream.Config.MaxAge", declare(fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", MaxAge: 3600}})},
		{"Options.HandlerTimeout", options(func(o *fxqueue.Options) { o.HandlerTimeout = 30 })},
		{"Consumer.Handle", with(func(c *fxqueue.Consumer) { c.Handle = nil })},
		{"use Consumer.MaxAttempts", with(func(c *fxqueue.Consumer) { c.Config.MaxDeliver = 3 })},
		{"AckPolicy", with(func(c *fxqueue.Consumer) { c.Config.AckPolicy = jetstream.AckNonePolicy })},
		{`"billing" of stream "ORDERS" is provided twice`, fx.Options(consume(billing(succeed)), consume(billing(succeed)))},
		{"declared twice", fx.Options(declare(fxqueue.Stream{Config: orders}), declare(fxqueue.Stream{Config: orders}))},
		{"Stream.Config.Name", declare(fxqueue.Stream{})},
		{"must come last", subscribe(fxqueue.Subscription{Subject: "a.>.b"})},
		{"Subscription.Handle", subscribe(fxqueue.Subscription{Subject: "a"})},
		{"fxqueue.AsConsumer needs", fx.Provide(fxqueue.AsConsumer(func() *fxqueue.Consumer { return nil }))},
	} {
		a := newApp(t, nobody.URL(), test.mistake)
		wantError(t, a.Err(), test.want)
		a.wantNoSecret(a.Err())
	}
	wantError(t, fx.New(fx.NopLogger, fxqueue.Module).Err(), "fxdrain.Module is missing")
}

func TestWhatTheServerLacksFailsTheStart(t *testing.T) {
	s, b := setup(t)
	must(b.CreatePushConsumer(t.Context(), "ORDERS", jetstream.ConsumerConfig{Durable: "pushed", DeliverSubject: "pushed"}))
	for want, c := range map[string]fxqueue.Consumer{
		"fxqueue.AsStream":    {Stream: "MISSING", Name: "billing"},
		"Consumer.MustExist":  {Stream: "ORDERS", Name: "billing", MustExist: true},
		"not a pull consumer": {Stream: "ORDERS", Name: "pushed"},
	} {
		c.Handle = succeed
		a := newApp(t, s.URL(), consume(c))
		if wantError(t, a.Start(t.Context()), want, c.Stream, c.Name); !a.client.Conn().IsClosed() {
			t.Error("the connection is still open")
		}
	}
}
