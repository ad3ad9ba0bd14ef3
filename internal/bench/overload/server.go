//go:build unix

package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"go.uber.org/fx"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

// childVariable makes this program the service, so that it has a scheduler of its own.
const childVariable = "OVERLOAD_SERVICE"

// serve runs the service, and prints its two addresses.
func serve() {
	routes := computeService
	if os.Getenv("DATABASE_URL") != "" {
		routes = queryService
	}
	fx.New(fxdrain.Module, fxhealth.Module, fxhttp.Module, fxgrpc.Module, fx.NopLogger, fx.Supply(zap.NewNop()), routes,
		fx.Invoke(func(seq *fxdrain.Sequence, h *fxhttp.Server, g *fxgrpc.Server) {
			go func() { // ends with the process
				<-seq.Started()
				fmt.Println(h.Addr(), g.Addr())
			}()
		}),
	).Run()
}

var computeService = fx.Options(
	fx.Provide(newComputer, fxhttp.AsRoute(computer.route), fxhttp.AsRoute(newJobRoute)),
	fx.Invoke(func(s *fxgrpc.Server, c computer) { pb.RegisterTestServiceServer(s, c) }))

// computer does the same work for HTTP and gRPC.
type computer struct {
	pb.UnimplementedTestServiceServer

	work time.Duration
}

func newComputer() (c computer, err error) {
	c.work, err = time.ParseDuration(os.Getenv("WORK"))
	return c, err
}

func (c computer) route() fxhttp.Route {
	return fxhttp.Route{Pattern: "GET /work", Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		compute(c.work)
		fmt.Fprintln(w, "done")
	})}
}

func (c computer) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	compute(c.work)
	return &pb.Empty{}, nil
}

const jobLength = 10 * time.Second

func newJobRoute() fxhttp.Route {
	return fxhttp.Route{Pattern: "GET /job", Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		end := time.Now().Add(jobLength)
		for range 32 {
			go func() {
				for time.Now().Before(end) {
					compute(time.Millisecond)
				}
			}()
		}
	})}
}

// compute keeps a CPU busy for a time, not counting the gaps in which it did not run.
// A fixed number of instructions would not do: a shared machine's speed varies by the second.
func compute(work time.Duration) {
	const gap = 20 * time.Microsecond
	for last := time.Now(); work > 0; {
		now := time.Now()
		work, last = work-min(now.Sub(last), gap), now
	}
}

// service is a child process that runs serve.
type service struct {
	cmd           *exec.Cmd
	url, grpcAddr string
}

func startService(env ...string) (*service, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self)
	cmd.Env = append([]string{childVariable + "=1", "HTTP_ADDR=127.0.0.1:0", "HTTP_UNENCRYPTED_HTTP2=true",
		"HTTP_ADAPTIVE=" + strconv.FormatBool(*adaptive), "DRAIN_DELAY=200ms", "HTTP_QUIET_PERIOD=0s", "HTTP_IDLE_GRACE=500ms",
		"GRPC_ADDR=127.0.0.1:0", "GRPC_ADAPTIVE=" + strconv.FormatBool(*adaptive), "GRPC_QUIET_PERIOD=0s"}, env...)
	cmd.Stderr = log.Writer()
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	var addr, grpcAddr string
	if _, err := fmt.Fscanln(out, &addr, &grpcAddr); err != nil {
		return nil, fmt.Errorf("the service did not start: %w", cmd.Wait())
	}
	return &service{cmd, "http://" + addr, grpcAddr}, nil
}

// stop sends SIGTERM and returns the exit code.
func (s *service) stop() int {
	_ = s.cmd.Process.Signal(syscall.SIGTERM) // if it has exited, the code says so
	_ = s.cmd.Wait()
	return s.cmd.ProcessState.ExitCode()
}

// client returns a way to ask for the service's work, and one to close its connections.
func (s *service) client(protocol string) (do request, hangUp func(), err error) {
	if protocol != gRPC {
		transport := newTransport(protocol)
		return get(transport, s.url+"/work"), transport.CloseIdleConnections, nil
	}
	conn, err := grpc.NewClient("passthrough:///"+s.grpcAddr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	statuses := map[codes.Code]int{codes.OK: http.StatusOK, codes.ResourceExhausted: http.StatusServiceUnavailable}
	return func(ctx context.Context) int {
		_, err := pb.NewTestServiceClient(conn).EmptyCall(ctx, &pb.Empty{})
		return statuses[status.Code(err)]
	}, func() { _ = conn.Close() }, err
}
