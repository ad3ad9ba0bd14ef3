package fxqueue_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxqueue"
)

// A consumer whose first attempt fails, and a publisher.
func Example() {
	charged := make(chan struct{})
	newBilling := func() fxqueue.Consumer {
		return fxqueue.Consumer{Stream: "ORDERS", Name: "billing", Workers: 8, Handle: func(_ context.Context, m *fxqueue.Message) error {
			fmt.Printf("%s, attempt %d\n", m.Data, m.Attempt)
			if m.Attempt == 1 {
				return fxqueue.RetryAfter(errors.New("the bank is busy"), 10*time.Millisecond)
			}
			close(charged)
			return nil
		}}
	}

	var client *fxqueue.Client
	app := fx.New(fxdrain.Module, fxqueue.Module, embeddedBroker,
		fx.Provide(fxqueue.AsStream(newOrders), fxqueue.AsConsumer(newBilling)),
		fx.Populate(&client))
	ctx := context.Background()
	check(app.Start(ctx))

	_, err := client.Publish(ctx, fxqueue.Outgoing{Subject: "orders.new", ID: "order-1", Data: []byte("order 1")})
	check(err)
	<-charged
	check(app.Stop(ctx))
	// Output:
	// order 1, attempt 1
	// order 1, attempt 2
}

func ExampleSubscription() {
	newQuotes := func() fxqueue.Subscription {
		return fxqueue.Subscription{Subject: "quotes", Queue: "quoters", Handle: func(_ context.Context, m *fxqueue.Message) ([]byte, error) {
			return fmt.Appendf(nil, "%s costs 3", m.Data), nil
		}}
	}

	var client *fxqueue.Client
	app := fx.New(fxdrain.Module, fxqueue.Module, embeddedBroker, fx.Provide(fxqueue.AsSubscription(newQuotes)), fx.Populate(&client))
	ctx := context.Background()
	check(app.Start(ctx))

	reply, err := client.Conn().RequestWithContext(ctx, "quotes", []byte("tea"))
	check(err)
	fmt.Println(string(reply.Data))
	check(app.Stop(ctx))
	// Output: tea costs 3
}

// A message fails for good, and is replayed once the bug is fixed.
func ExampleDeadLetters_ReplayAll() {
	newBilling := func() fxqueue.Consumer {
		return fxqueue.Consumer{Stream: "ORDERS", Name: "billing", Handle: func(ctx context.Context, m *fxqueue.Message) error {
			if !fxqueue.OriginOf(ctx).Replay { // stands for the version with the bug
				return fxqueue.Permanent(errors.New("a bug"))
			}
			fmt.Printf("fixed: %s\n", m.Data)
			return nil
		}}
	}

	var client *fxqueue.Client
	app := fx.New(fxdrain.Module, fxqueue.Module, embeddedBroker,
		fx.Provide(fxqueue.AsStream(newOrders), fxqueue.AsConsumer(newBilling)),
		fx.Populate(&client))
	ctx := context.Background()
	check(app.Start(ctx))
	_, err := client.Publish(ctx, fxqueue.Outgoing{Subject: "orders.new", Data: []byte("order 1")})
	check(err)

	var result fxqueue.ReplayResult
	for ; result.Replayed == 0; time.Sleep(time.Millisecond) { // until the letter is there
		result, err = client.DeadLetters().ReplayAll(ctx, "ORDERS", "billing")
		check(err)
	}
	fmt.Printf("%+v\n", result)
	check(app.Stop(ctx))
	// Output:
	// fixed: order 1
	// {Replayed:1 Failed:0 Incomplete:0 Skipped:0}
}

func newOrders() fxqueue.Stream {
	return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "ORDERS", Subjects: []string{"orders.>"}}}
}

// embeddedBroker stands in for NATS_URL, and keeps the examples quiet.
var embeddedBroker = fx.Options(fx.NopLogger, fx.Supply(zap.NewNop()),
	fx.Decorate(func(o fxqueue.Options, lc fx.Lifecycle) fxqueue.Options {
		dir, err := os.MkdirTemp("", "nats")
		check(err)
		s, err := server.NewServer(&server.Options{Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: dir, NoSigs: true})
		check(err)
		s.Start()
		if !s.ReadyForConnections(time.Minute) {
			log.Fatal("NATS did not start")
		}
		lc.Append(fx.StopHook(func() error {
			s.Shutdown()
			return os.RemoveAll(dir)
		}))
		o.URL = s.ClientURL()
		return o
	}))

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
