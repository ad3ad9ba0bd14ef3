package socket

import (
	"context"
	"io"
	"net"
	"testing"
	"time"
)

func TestAQuiescedListenerServesItsBacklogAndTakesNoMore(t *testing.T) {
	l, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			_, _ = io.CopyN(c, c, 1)
			_ = c.Close()
		}
	}()

	Quiesce(t.Context(), l)
	if late, err := net.DialTimeout("tcp", l.Addr().String(), 200*time.Millisecond); err == nil {
		_ = late.Close()
		t.Error("a client connected, which the close could reset")
	}
	_, _ = client.Write([]byte("x")) // the read shows a failure
	if echo, err := io.ReadAll(client); string(echo) != "x" {
		t.Errorf("the earlier client got %q (error: %v)", echo, err)
	}
}

func TestQuiesceWaitsForAClientThatIsNotYetAccepted(t *testing.T) {
	l, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 3*handshakeTime)
	defer cancel()
	if Quiesce(ctx, l); ctx.Err() == nil {
		t.Error("it returned early, with a client in the backlog")
	}
}
