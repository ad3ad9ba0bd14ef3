package fxgrpc_test

import (
	"io"
	"net"
	"testing"

	"golang.org/x/net/http2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

func TestIdleAndSilentConnectionsMakeRoomAndABusyOneDoesNot(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	a := start(t, handlers{}, g.stuckService(), configured(func(o *fxgrpc.Options) { o.MaxConnections = 2 }))
	busy := background(t.Context(), a.dial().callStuck)
	testkit.Receive(t, g.entered)
	silent, err := net.Dial("tcp", a.server.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer silent.Close()

	idle := connect(t, a, insecure.NewCredentials())
	_, _ = io.Copy(io.Discard, silent) // it ends when the server closes it
	idle.call(1)
	await[*http2.DataFrame](idle)

	wantCode(t, a.dial().call(t.Context()), codes.OK)
	if last := await[*http2.GoAwayFrame](idle).LastStreamID; last != 1 {
		t.Errorf("the evicted client was told that the streams after %d were not handled", last)
	}
	g.open()
	if wantCode(t, testkit.Receive(t, busy), codes.OK); a.logs.FilterMessageSnippet("GRPC_MAX_CONNECTIONS").Len() != 1 {
		t.Errorf("logged %v", a.logs.All())
	}
}
