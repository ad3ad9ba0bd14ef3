package queuetest_test

import (
	"context"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/fx/fxtest"
	"go.uber.org/goleak"
	"go.uber.org/zap/zaptest"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/queuetest"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestOptionBeatsTheEnvironmentAndLeavesDecorateToTheApp(t *testing.T) {
	t.Setenv("NATS_URL", natstest.NewProxy(t, "").URL())
	t.Setenv("NATS_CREDS", "missing.creds")
	broker := queuetest.Start(t)

	handled := make(chan string, 1)
	var client *fxqueue.Client
	var options fxqueue.Options
	app := fxtest.New(t, fxdrain.Module, fxqueue.Module, draintest.Option, broker.Option(), fx.Supply(zaptest.NewLogger(t)),
		fx.Decorate(func(o fxqueue.Options) fxqueue.Options { o.MaxAttempts = 3; return o }),
		fx.Provide(
			fxqueue.AsStream(func() fxqueue.Stream { return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "orders"}} }),
			fxqueue.AsConsumer(func() fxqueue.Consumer {
				return fxqueue.Consumer{Stream: "orders", Name: "billing", Handle: func(_ context.Context, m *fxqueue.Message) error {
					handled <- string(m.Data)
					return nil
				}}
			})),
		fx.Populate(&client, &options))
	defer app.RequireStart().RequireStop()

	if _, err := client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders", Data: []byte("hello")}); err != nil {
		t.Fatal(err)
	}
	if got := testkit.Receive(t, handled); got != "hello" || options.MaxAttempts != 3 || options.URL != broker.URL() {
		t.Errorf("handled %q with %+v", got, options)
	}
}

func TestARestartKeepsTheAddressAndTheData(t *testing.T) {
	broker := queuetest.Start(t)
	var client *fxqueue.Client
	app := fxtest.New(t, fxdrain.Module, fxqueue.Module, draintest.Option, broker.Option(), fx.Supply(zaptest.NewLogger(t)), fx.Populate(&client),
		fx.Decorate(func(o fxqueue.Options) fxqueue.Options { o.PublishTimeout = testkit.Patience; return o }),
		fx.Provide(fxqueue.AsStream(func() fxqueue.Stream { return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "orders"}} })))
	defer app.RequireStart().RequireStop()
	wantStoredAt := func(sequence uint64) {
		t.Helper()
		if ack, err := client.Publish(t.Context(), fxqueue.Outgoing{Subject: "orders"}); err != nil || ack.Sequence != sequence {
			t.Fatalf("message %d gave %+v: %v", sequence, ack, err)
		}
	}
	wantStoredAt(1)

	broker.Stop()
	broker.Stop()
	testkit.Until(t, "the app has lost its link", func() bool { return !client.Conn().IsConnected() })
	if conn, err := nats.Connect(broker.URL()); err == nil {
		conn.Close()
		t.Fatal("a stopped server took a client")
	}
	broker.Restart()
	wantStoredAt(2)
	broker.Restart()
	wantStoredAt(3)
}

func TestARestartRightAfterAnAckKeepsTheConsumersState(t *testing.T) {
	broker, ctx := queuetest.Start(t), t.Context()
	connect := func() jetstream.JetStream {
		conn := must(nats.Connect(broker.URL(), nats.NoReconnect(), nats.Timeout(testkit.Patience)))
		t.Cleanup(conn.Close)
		return must(jetstream.New(conn, jetstream.WithDefaultTimeout(testkit.Patience)))
	}
	js := connect()
	stream := must(js.CreateStream(ctx, jetstream.StreamConfig{Name: "orders"}))
	consumer := must(stream.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "billing"}))
	must(js.Publish(ctx, "orders", nil))
	ctx, cancel := context.WithTimeout(ctx, testkit.Patience)
	defer cancel()
	if err := must(consumer.Next()).DoubleAck(ctx); err != nil {
		t.Fatal(err)
	}
	broker.Restart()
	if info := must(connect().Consumer(ctx, "orders", "billing")).CachedInfo(); info.AckFloor.Stream != 1 {
		t.Errorf("the ack floor is %+v", info.AckFloor)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
