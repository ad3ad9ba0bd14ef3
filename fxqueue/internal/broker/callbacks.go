package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/wait"
)

// withCallbacks puts the link's callbacks in front of any that the user set.
func (l *Link) withCallbacks(theirs nats.Options) nats.Options {
	n := theirs
	n.ReconnectErrCB = func(conn *nats.Conn, err error) {
		l.dialErr.Store(&err)
		if theirs.ReconnectErrCB != nil {
			theirs.ReconnectErrCB(conn, err)
		}
	}
	n.DisconnectedErrCB = func(conn *nats.Conn, err error) {
		l.denials.reset()
		if !conn.IsClosed() {
			l.log.Warn("disconnected from NATS", zap.Error(err))
		}
		if theirs.DisconnectedErrCB != nil {
			theirs.DisconnectedErrCB(conn, err)
		}
	}
	n.AsyncErrorCB = func(conn *nats.Conn, sub *nats.Subscription, err error) {
		l.asyncError(conn, err)
		if theirs.AsyncErrorCB != nil {
			theirs.AsyncErrorCB(conn, sub, err)
		}
	}
	n.ReconnectedCB = both(l.reconnected, theirs.ReconnectedCB)
	n.LameDuckModeHandler = both(func(*nats.Conn) { wait.Signal(l.lameDuck) }, theirs.LameDuckModeHandler)
	n.ClosedCB = both(l.closedForGood, theirs.ClosedCB)
	return n
}

func both(ours, theirs nats.ConnHandler) nats.ConnHandler {
	return func(conn *nats.Conn) {
		ours(conn)
		if theirs != nil {
			theirs(conn)
		}
	}
}

// asyncError passes a denial to whoever is waiting for it, and logs the rest.
func (l *Link) asyncError(conn *nats.Conn, err error) {
	denied := parseDenial(err)
	if denied == nil {
		l.log.Error("NATS reported an error", zap.Error(err))
		return
	}
	// A server in our domain drops the domain from a subject before it checks
	// the right, and a server outside it does not. Callers name neither.
	if call, ok := strings.CutPrefix(denied.Subject, "$JS."+l.config.Domain+".API."); ok {
		denied.Subject = apiSubject(call)
	}
	// nats.go takes all replies on one subscription, with a wildcard for the last token.
	reply := conn.NewRespInbox()
	ofInbox := denied.operation == opSubscribe && denied.Subject == reply[:strings.LastIndex(reply, ".")]+".*"
	if ofInbox {
		denied.grant = cmp.Or(conn.Opts.InboxPrefix, "_INBOX") + ".>"
	}
	if l.denials.report(denied, ofInbox) {
		l.log.Error("NATS denied an operation", zap.Error(denied))
	}
}

func (l *Link) reconnected(conn *nats.Conn) {
	l.log.Info("reconnected to NATS", zap.String("server", conn.ConnectedAddr()))
	l.checkVersion(conn)
}

// moveOffLameDucks leaves each server that announces its shutdown, until ctx ends. It
// first lets the open pulls expire, so that no message is on its way to the old connection.
func (l *Link) moveOffLameDucks(ctx context.Context) {
	for wait.For(ctx, l.lameDuck) {
		duck := l.conn.ConnectedServerId()
		gone := func() bool { return duck == "" || l.conn.ConnectedServerId() != duck }
		for !gone() && !l.hasOtherServer() {
			if !wait.Sleep(ctx, l.config.Timers.FindServer) {
				return
			}
		}
		l.moving.Store(true)
		if wait.Until(ctx, func() bool { return l.openPulls.Load() == 0 || gone() }) && !gone() {
			_ = l.conn.ForceReconnect() // fails only on a closed connection
			l.log.Info("left a NATS server that is shutting down")
		}
		l.moving.Store(false)
	}
}

// hasOtherServer says whether there is somewhere to go. A single URL may be a balancer's or
// a lone server's, so it tries a second connection, which a server in lame-duck mode refuses.
func (l *Link) hasOtherServer() bool {
	if len(l.conn.Servers()) > 1 {
		return true
	}
	trial := l.config.NATS
	trial.RetryOnFailedConnect, trial.AllowReconnect, trial.NoCallbacksAfterClientClose, trial.ConnectedCB = false, false, true, nil
	conn, err := trial.Connect()
	if err == nil {
		conn.Close()
	}
	return err == nil
}

// closedForGood stops an app that would otherwise live on without its broker.
func (l *Link) closedForGood(conn *nats.Conn) {
	if l.ctx.Err() == nil {
		l.config.Fail(fmt.Errorf("fxqueue: the connection to NATS at %s closed for good: %w",
			l.config.Hosts, cmp.Or(conn.LastError(), errors.New("the app closed it"))))
	}
}
