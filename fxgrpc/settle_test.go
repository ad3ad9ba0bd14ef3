package fxgrpc_test

import (
	"bytes"
	"context"
	"io"
	"math"
	"net"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/internal/frames"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// wire is a client that writes its own frames.
type wire struct {
	*http2.Framer
	t    *testing.T
	conn net.Conn
}

// connect returns once the server has answered a ping, and so has finished its handshake.
func connect(t *testing.T, a *app, creds credentials.TransportCredentials) *wire {
	t.Helper()
	addr := a.server.Addr().String()
	conn, err := net.Dial("tcp", addr)
	if err == nil {
		conn, _, err = creds.ClientHandshake(t.Context(), addr, conn)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(testkit.Patience))
	w := &wire{http2.NewFramer(conn, conn), t, conn}
	_, _ = io.WriteString(conn, http2.ClientPreface)
	_ = w.WriteSettings()
	_ = w.WritePing(false, [8]byte{})
	await[*http2.PingFrame](w)
	return w
}

// await skips to the next frame of a type.
func await[F http2.Frame](w *wire) F {
	w.t.Helper()
	for {
		frame, err := w.ReadFrame()
		if err != nil {
			w.t.Fatalf("waiting for a %T: %v", *new(F), err)
		}
		if f, ok := frame.(F); ok {
			return f
		}
	}
}

func (w *wire) call(stream uint32) {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for _, f := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":path", unaryMethod}, {":authority", "test"}, {"content-type", "application/grpc"}} {
		_ = encoder.WriteField(hpack.HeaderField{Name: f[0], Value: f[1]})
	}
	_ = w.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: block.Bytes(), EndHeaders: true})
	_ = w.WriteData(stream, true, make([]byte, 5)) // an empty message
}

// awaitDrainPing skips the pings with which grpc-go measures the link, and leaves them unanswered.
func (w *wire) awaitDrainPing() [8]byte {
	w.t.Helper()
	for {
		if data := await[*http2.PingFrame](w).Data; data != [8]byte{2, 4, 16, 16, 9, 14, 7, 7} {
			return data
		}
	}
}

// Go's net/http client, and so a proxy built on it, can write a stream just after it has answered the ping.
func TestAStreamThatFollowsTheAnswerToThePingIsServed(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, serverCreds, clientCreds credentials.TransportCredentials) {
		wantSettled(t, clientCreds, func(o *fxgrpc.Options) { o.Credentials = serverCreds })
	})
}

// With no buffer, grpc-go writes its GOAWAY and its ping apart.
func TestAServerWithNoWriteBufferLetsItsClientsSettleToo(t *testing.T) {
	t.Parallel()
	wantSettled(t, insecure.NewCredentials(), func(o *fxgrpc.Options) { o.ServerOptions = []grpc.ServerOption{grpc.WriteBufferSize(0)} })
}

func wantSettled(t *testing.T, clientCreds credentials.TransportCredentials, configure func(*fxgrpc.Options)) {
	a := start(t, handlers{}, delay(0), configured(configure))
	w := connect(t, a, clientCreds)
	stopped := a.beginStop()
	if last := await[*http2.GoAwayFrame](w).LastStreamID; last != math.MaxInt32 {
		t.Fatalf("the first GOAWAY refuses the streams after %d", last)
	}
	answered := time.Now()
	_ = w.WritePing(true, w.awaitDrainPing())

	// Only a server that has not yet sent its final GOAWAY pings again.
	second := w.awaitDrainPing()
	if waited := time.Since(answered); waited < frames.Settle {
		t.Errorf("the client had %v to settle", waited)
	}
	w.call(1)
	_ = w.WritePing(true, second)
	if last := await[*http2.GoAwayFrame](w).LastStreamID; last != 1 {
		t.Errorf("the final GOAWAY refuses the streams after %d", last)
	}
	_, _ = io.Copy(io.Discard, w.conn)
	w.conn.Close()
	if a.wantClean(stopped); a.tally().Finished != 1 {
		t.Errorf("got %+v, want the call finished", a.tally())
	}
}

// slowCredentials take a second over the client's side of the handshake.
type slowCredentials struct {
	credentials.TransportCredentials
	ended time.Time
}

func (c *slowCredentials) ClientHandshake(ctx context.Context, addr string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	time.Sleep(time.Second)
	c.ended = time.Now()
	return c.TransportCredentials.ClientHandshake(ctx, addr, conn)
}

func TestANewConnectionHasTimeForItsFirstCallAfterItsHandshake(t *testing.T) {
	t.Parallel()
	// The grace for handshakes ends meanwhile, and must not end this wait with it.
	a := start(t, handlers{}, delay(0), configured(func(o *fxgrpc.Options) { o.HandshakeGrace = time.Millisecond }))
	handshake := &slowCredentials{TransportCredentials: insecure.NewCredentials()}
	w := connect(t, a, handshake)
	stopped := a.beginStop()
	await[*http2.GoAwayFrame](w)
	if had := time.Since(handshake.ended); had < 500*time.Millisecond {
		t.Errorf("it was told to leave after %v", had)
	}
	w.conn.Close()
	a.wantClean(stopped)
}

func TestAFirstCallIsAwaitedAfterTheStopHasGivenUpOnHandshakes(t *testing.T) {
	t.Parallel()
	// Handshakes get a quarter of the 1.4 s to the work deadline.
	a := start(t, handlers{}, budget(fxdrain.Options{Timeout: testkit.Patience + 1400*time.Millisecond, Reserve: testkit.Patience}))
	handshake := &slowCredentials{TransportCredentials: insecure.NewCredentials()}
	w := connect(t, a, handshake)
	stopped := a.beginStop()
	for left := false; !left; {
		frame, err := w.ReadFrame()
		left = err != nil || frame.Header().Type == http2.FrameGoAway
	}
	if had := time.Since(handshake.ended); had < 500*time.Millisecond {
		t.Errorf("it was told to leave after %v", had)
	}
	w.conn.Close()
	_ = testkit.Receive(t, stopped) // a busy machine may miss so short a deadline
}

func TestAMessageThatHoldsThePingsBytesIsUnchanged(t *testing.T) {
	t.Parallel()
	body := bytes.Repeat(frames.Ping("\x01\x06\x01\x08\x00\x03\x03\x09"), 10_000)
	a := start(t, handlers{stream: func(s duplex) error {
		_ = s.SendHeader(nil)
		<-fxgrpc.Draining(s.Context())
		return s.Send(&pb.StreamingOutputCallResponse{Payload: &pb.Payload{Body: body}})
	}}, delay(0), patientWithStreams)
	stream, err := a.dial().FullDuplexCall(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	_, _ = stream.Header()
	stopped := a.beginStop()
	if got, err := stream.Recv(); !bytes.Equal(got.GetPayload().GetBody(), body) {
		t.Errorf("the message was changed or lost: %v", err)
	}
	_, _ = stream.Recv()
	a.wantClean(stopped)
}

func TestAHandlerSeesItsPeersCredentialsOrNone(t *testing.T) {
	withAndWithoutTLS(t, func(t *testing.T, serverCreds, clientCreds credentials.TransportCredentials) {
		g := newGate(t)
		g.open()
		a := start(t, g.handlers(), configured(func(o *fxgrpc.Options) { o.Credentials = serverCreds }))
		if err := a.dial(grpc.WithTransportCredentials(clientCreds)).call(t.Context()); err != nil {
			t.Fatal(err)
		}
		p, _ := peer.FromContext(testkit.Receive(t, g.entered))
		if _, secure := p.AuthInfo.(credentials.TLSInfo); secure != (serverCreds != nil) || !secure && p.AuthInfo != nil {
			t.Errorf("got %#v", p.AuthInfo)
		}
	})
}
