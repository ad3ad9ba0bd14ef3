package socket

import (
	"context"
	"net"
	"time"
)

const (
	// handshakeTime is for the TCP handshakes that are under way to complete.
	handshakeTime = 100 * time.Millisecond
	// backlogTimeout bounds the wait for a server that cannot accept.
	backlogTimeout = 2 * time.Second
	backlogPoll    = time.Millisecond
)

// Quiesce prepares l to be closed while clients may still be connecting. Closing
// a listener resets the connections that it has yet to accept, and their clients,
// having sent a request, cannot know that it is safe to send again. So on Linux
// Quiesce makes l refuse new clients, which have sent nothing and can safely go
// elsewhere, lets the handshakes that are under way end, and calls [AwaitAccepted].
// An error says that the kernel would not refuse them; the backlog is still awaited.
//
// l must come from [Listen] and must not be held: the change outlives the process.
func Quiesce(ctx context.Context, l net.Listener) error {
	err := refuseNew(l)
	select {
	case <-time.After(handshakeTime):
	case <-ctx.Done():
	}
	AwaitAccepted(ctx, l)
	return err
}

// AwaitAccepted waits, briefly, until the caller's accept loop has emptied l's
// backlog. It returns at once where the system cannot tell.
func AwaitAccepted(ctx context.Context, l net.Listener) {
	ctx, cancel := context.WithTimeout(ctx, backlogTimeout)
	defer cancel()
	for hasBacklog(l) && ctx.Err() == nil {
		time.Sleep(backlogPoll)
	}
}
