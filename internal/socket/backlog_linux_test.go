package socket

import (
	"context"
	"io"
	"net"
	"testing"
	"time"
)

// withBacklog returns a listener, and a client that it has yet to accept.
func withBacklog(t *testing.T) (net.Listener, net.Conn) {
	l, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	client, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return l, client
}

func TestAQuiescedListenerServesItsBacklogAndTakesNoMore(t *testing.T) {
	l, client := withBacklog(t)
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
	l, _ := withBacklog(t)
	ctx, cancel := context.WithTimeout(t.Context(), 3*handshakeTime)
	defer cancel()
	if Quiesce(ctx, l); ctx.Err() == nil {
		t.Error("it returned early, with a client in the backlog")
	}
}
