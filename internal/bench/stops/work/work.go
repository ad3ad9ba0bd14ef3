// Package work is the handlers that every server under comparison runs.
package work

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

// Duration is about as long as a write to a database takes.
const Duration = 5 * time.Millisecond

// SlowDuration is about as long as a call to a payment provider takes.
const SlowDuration = 500 * time.Millisecond

// Order reads the request and takes [Duration].
func Order(w http.ResponseWriter, r *http.Request) { accept(w, r, Duration) }

// Payment reads the request and takes [SlowDuration].
func Payment(w http.ResponseWriter, r *http.Request) { accept(w, r, SlowDuration) }

func accept(w http.ResponseWriter, r *http.Request, work time.Duration) {
	_, _ = io.Copy(io.Discard, r.Body)
	time.Sleep(work)
	w.WriteHeader(http.StatusAccepted)
}

// Ready is the peers' readiness probe.
func Ready(http.ResponseWriter, *http.Request) {}

// Announcement begins the line in which a server says where it listens.
const Announcement = "listening on "

// Announce prints that line, for a caller that has let the server pick its port.
func Announce(addr net.Addr) { fmt.Println(Announcement + addr.String()) }
