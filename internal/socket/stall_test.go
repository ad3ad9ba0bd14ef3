package socket

import (
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAWriteThatWaitsTooLongIsAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, client := net.Pipe()
		watch := &StallWatch{Conn: server, Limit: 16 * time.Second, Stalled: func() { _ = server.Close() }}
		for range 3 {
			time.AfterFunc(15*time.Second, func() { _, _ = client.Read(make([]byte, 1)) })
			if _, err := watch.Write(server, []byte("x")); err != nil {
				t.Fatalf("a slow client was dropped: %v", err)
			}
			time.Sleep(time.Minute) // silence is no stall
		}
		began := time.Now()
		if _, err := watch.Write(server, []byte("x")); err == nil || time.Since(began) > 18*time.Second {
			t.Errorf("the write returned %v after %v", err, time.Since(began))
		}
	})
}
