package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/fxgrace/fxgrace/internal/bench/stops/work"
	"github.com/fxgrace/fxgrace/internal/load/foreign"
)

// instance is a running server.
type instance struct {
	cmd  *exec.Cmd
	addr string
	log  strings.Builder // only to be read once the server has ended
}

// start returns once the server listens, on a port of its own choice. It is killed if ctx ends.
func (p programs) start(ctx context.Context, srv server, cert foreign.Certificate) (*instance, error) {
	in := &instance{cmd: exec.CommandContext(ctx, p.path(srv.program), srv.mode)}
	in.cmd.Env = append(append(os.Environ(), cert.Env()...), "PORT=0", "HTTP_ADDR=127.0.0.1:0", "GRPC_ADDR=127.0.0.1:0", "DRAIN_DELAY="+deployDelay.String())
	in.cmd.Stderr = &in.log
	out, err := in.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := in.cmd.Start(); err != nil {
		return nil, err
	}
	line, _ := bufio.NewReader(out).ReadString('\n')
	addr, ok := strings.CutPrefix(strings.TrimSpace(line), work.Announcement)
	if !ok {
		in.kill()
		return nil, fmt.Errorf("%s did not say where it listens: %q\n%s", srv.name, line, &in.log)
	}
	in.addr = addr
	return in, nil
}

func (in *instance) terminate() error { return in.cmd.Process.Signal(syscall.SIGTERM) }

// wait fails unless the server exits 0.
func (in *instance) wait() error {
	if err := in.cmd.Wait(); err != nil {
		return fmt.Errorf("%s: %w\n%s", in.cmd, err, &in.log)
	}
	return nil
}

// kill ends the server, if it has not ended.
func (in *instance) kill() {
	_ = in.cmd.Process.Kill()
	_ = in.cmd.Wait()
}
