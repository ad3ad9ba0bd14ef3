// Package socket opens the listener that an address names, and closes sockets without losing what is in them.
package socket

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"

	"github.com/coreos/go-systemd/v22/activation"
)

const heldPrefix = "systemd:"

// Held says whether addr names a socket that systemd holds, as "systemd:NAME" does.
func Held(addr string) bool { return strings.HasPrefix(addr, heldPrefix) }

// passed is what systemd gave the process. It can be read only once.
var passed = sync.OnceValue(func() []*os.File { return activation.Files(true) })

// serving has the names of the held sockets that have a listener. The kernel would
// allow a second, and deal the connections out between the two servers.
var serving sync.Map

// Listen listens on a TCP address.
func Listen(addr string) (net.Listener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false) // Quiesce and QueuesOf are made for plain TCP
	return config.Listen(context.Background(), "tcp", addr)
}

// Open returns at least one listener: that of a TCP address, or one for each ListenStream of
// the unit whose FileDescriptorName is in "systemd:NAME". Closing a listener of the second
// kind leaves systemd's socket open, so new connections wait there for the next process.
func Open(addr string) ([]net.Listener, error) {
	if name, held := strings.CutPrefix(addr, heldPrefix); held {
		return openHeld(name)
	}
	l, err := Listen(addr)
	if err != nil {
		return nil, err
	}
	return []net.Listener{l}, nil
}

func openHeld(name string) ([]net.Listener, error) {
	var names []string
	var found []*os.File
	for _, f := range passed() {
		names = append(names, f.Name())
		if f.Name() == name {
			found = append(found, f)
		}
	}
	switch {
	case len(names) == 0:
		return nil, fmt.Errorf("systemd passed no sockets: start the service through a .socket unit with FileDescriptorName=%s, and with no shell or wrapper that forks in ExecStart", name)
	case len(found) == 0:
		return nil, fmt.Errorf("systemd passed no socket named %q, only %q: use one of those, or set FileDescriptorName=%s in the .socket unit", name, names, name)
	}
	if _, taken := serving.LoadOrStore(name, true); taken {
		return nil, fmt.Errorf("systemd's socket %q already has a server in this process: give each server a .socket unit with its own FileDescriptorName", name)
	}
	release := sync.OnceFunc(func() { serving.Delete(name) })
	var listeners []net.Listener
	for _, f := range found {
		l, err := net.FileListener(f)
		if err != nil {
			for _, l := range listeners {
				_ = l.Close() // it is only a copy of the descriptor
			}
			release()
			return nil, fmt.Errorf("systemd's socket %q cannot accept connections: give its unit ListenStream and Accept=no: %w", name, err)
		}
		listeners = append(listeners, &heldListener{l, release})
	}
	return listeners, nil
}

// heldListener frees its socket's name when it is closed.
type heldListener struct {
	net.Listener
	release func()
}

func (l *heldListener) Close() error {
	defer l.release()
	return l.Listener.Close()
}
