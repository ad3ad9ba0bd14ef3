package fxgrpc_test

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/fxgrace/fxgrace/fxgrpc"
)

// poolCapacity is how many calls a second a pooled handler can serve.
const poolCapacity = 100

// pooled needs one of four connections for 40 ms, and does not notice that its client has gone.
func pooled() func(context.Context) error {
	conns := make(chan struct{}, 4)
	return func(context.Context) error {
		conns <- struct{}{}
		time.Sleep(40 * time.Millisecond)
		<-conns
		return nil
	}
}

// simulate runs a server and its client in virtual time, over a connection in memory.
func simulate(t *testing.T, unary func(context.Context) error, test func(*app, client)) {
	synctest.Test(t, func(t *testing.T) {
		l := bufconn.Listen(1 << 20)
		a := build(t, handlers{unary: unary}, configured(func(o *fxgrpc.Options) { o.Listener = l })).start()
		test(a, dial(t, "memory", grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return l.DialContext(ctx) })))
	})
}

// offer makes calls at random times, each with a deadline, and counts their codes.
func offer(perSecond float64, d, deadline time.Duration, call func(context.Context) error) map[codes.Code]int {
	var mu sync.Mutex
	var wg sync.WaitGroup
	counts, rng := map[codes.Code]int{}, rand.New(rand.NewPCG(1, 2))
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(time.Duration(rng.ExpFloat64() / perSecond * 1e9)) {
		wg.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), deadline)
			defer cancel()
			code := status.Code(call(ctx))
			mu.Lock()
			defer mu.Unlock()
			counts[code]++
		})
	}
	wg.Wait()
	return counts
}

func TestTheAdaptiveLimitKeepsAMethodNearItsCapacity(t *testing.T) {
	var work func(context.Context) error // made in the bubble
	simulate(t, func(ctx context.Context) error { return work(ctx) }, func(a *app, c client) {
		work = pooled()
		offer(poolCapacity/2, 5*time.Second, time.Second, c.call)
		var other map[codes.Code]int
		var wg sync.WaitGroup
		wg.Go(func() {
			other = offer(10, 20*time.Second, time.Second, func(ctx context.Context) error {
				return c.Invoke(ctx, pb.TestService_EmptyCall_FullMethodName, &pb.Empty{}, &pb.Empty{})
			})
		})
		got := offer(3*poolCapacity, 20*time.Second, time.Second, c.call)
		if wg.Wait(); got[codes.OK] < 20*poolCapacity*8/10 || got[codes.ResourceExhausted] == 0 || len(other) != 1 || other[codes.Unimplemented] == 0 {
			a.t.Errorf("at three times its capacity a method answered %v, and another %v", got, other)
		}
		if records := a.logs.FilterMessage("adaptive limit engaged").All(); len(records) != 1 || records[0].ContextMap()["method"] != unaryMethod {
			a.t.Errorf("the log has %v", records)
		}
	})
}

func TestAHandlersOwnDeadlineEngagesTheAdaptiveLimit(t *testing.T) {
	hang := func(context.Context) error {
		time.Sleep(2 * time.Second)
		return status.Error(codes.DeadlineExceeded, "the dependency did not answer")
	}
	for variable, refuses := range map[string]bool{"true": true, "false": false} {
		t.Setenv("GRPC_ADAPTIVE", variable)
		simulate(t, hang, func(a *app, c client) {
			if got := offer(50, 6*time.Second, time.Minute, c.call); got[codes.ResourceExhausted] > 0 != refuses {
				a.t.Errorf("with GRPC_ADAPTIVE=%s the answers were %v", variable, got)
			}
		})
	}
}
