package fxqueue_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"go.uber.org/fx"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxdrain/draintest"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/internal/testbroker"
	"github.com/fxgrace/fxgrace/internal/natstest"
	"github.com/fxgrace/fxgrace/internal/testkit"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

const secret = "hunter2"

func (a *app) wantNoSecret(err error) {
	a.t.Helper()
	if all := fmt.Sprint(err, a.logs.All()); strings.Contains(all, secret) {
		a.t.Errorf("the secret shows in %s", all)
	}
}

// roundTrip publishes and consumes one message.
func roundTrip(t *testing.T, url string, change func(*fxqueue.Options)) {
	var l ledger
	a := start(t, url, options(change), declare(fxqueue.Stream{Config: orders}), consume(billing(l.handle)))
	must(a.client.Publish(t.Context(), order))
	l.await(t, 1)
	a.wantNoSecret(a.stop().Err)
}

func write(t *testing.T, data []byte) string {
	name := filepath.Join(t.TempDir(), "file")
	ok(os.WriteFile(name, data, 0o600))
	return name
}

func TestTheStartWaitsForTheBroker(t *testing.T) {
	s, _ := setup(t)
	proxy := natstest.NewProxy(t, s.Addr())
	proxy.Down()
	refused := make(chan struct{}, 1000)
	a := newApp(t, proxy.URL(), options(func(o *fxqueue.Options) {
		o.Connect = []nats.Option{nats.ReconnectErrHandler(func(*nats.Conn, error) { refused <- struct{}{} })}
	}))
	started := usercode.Go(func() error { return a.Start(t.Context()) })
	testkit.Receive(t, refused)
	proxy.Heal()
	ok(testkit.Receive(t, started))
}

func TestAnAbsentBrokerIsNamedWithoutSecrets(t *testing.T) {
	t.Parallel()
	first, second := natstest.NewProxy(t, "").Addr(), natstest.NewProxy(t, "").Addr()
	a := newApp(t, "nats://app:"+secret+"@"+first+", "+secret+"@"+second, options(func(o *fxqueue.Options) { o.ConnectTimeout = 100 * time.Millisecond }))
	err := a.Start(t.Context())
	wantError(t, err, first+", "+second, "NATS_URL", "NATS_CONNECT_TIMEOUT")
	a.wantNoSecret(err)
}

func TestSeveralURLs(t *testing.T) {
	t.Parallel()
	roundTrip(t, " "+natstest.NewProxy(t, "").URL()+" , "+natstest.Start(t).Addr()+",", func(*fxqueue.Options) {})
}

func TestToken(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t, func(o *server.Options) { o.Authorization = secret })
	roundTrip(t, s.URL(), func(o *fxqueue.Options) { o.Token = secret })

	a := newApp(t, s.URL(), options(func(o *fxqueue.Options) { o.Token, o.ConnectTimeout = secret+"?", time.Hour }))
	err := a.Start(t.Context())
	wantError(t, err, "refused our credentials", "NATS_TOKEN", s.Addr())
	a.wantNoSecret(err)
}

func TestCredentialsFile(t *testing.T) {
	t.Parallel()
	operator, user := must(nkeys.CreateOperator()), must(nkeys.CreateUser())
	system, account := must(nkeys.CreateAccount()), must(nkeys.CreateAccount())
	id := func(key nkeys.KeyPair) string { return must(key.PublicKey()) }
	claims := jwt.NewAccountClaims(id(account))
	claims.Limits.DiskStorage = jwt.NoLimit
	resolver := &server.MemAccResolver{}
	ok(resolver.Store(id(account), must(claims.Encode(operator))))
	ok(resolver.Store(id(system), must(jwt.NewAccountClaims(id(system)).Encode(operator))))
	s := natstest.Start(t, func(o *server.Options) {
		o.TrustedKeys, o.AccountResolver, o.SystemAccount = []string{id(operator)}, resolver, id(system)
	})
	creds := write(t, must(jwt.FormatUserConfig(must(jwt.NewUserClaims(id(user)).Encode(account)), must(user.Seed()))))
	roundTrip(t, s.URL(), func(o *fxqueue.Options) { o.CredentialsFile = creds })
}

func TestMutualTLS(t *testing.T) {
	t.Parallel()
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))})
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))})
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM(certPEM)
	s := natstest.Start(t, func(o *server.Options) {
		o.TLSTimeout = testkit.Patience.Seconds()
		o.TLSConfig = &tls.Config{Certificates: []tls.Certificate{must(tls.X509KeyPair(certPEM, keyPEM))}, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
	})
	roundTrip(t, s.URL(), func(o *fxqueue.Options) {
		o.CAFile, o.CertFile, o.KeyFile = write(t, certPEM), write(t, certPEM), write(t, keyPEM)
	})
}

func TestDomainAndNATSOptions(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t, func(o *server.Options) { o.JetStreamDomain = "hub" })
	closed := make(chan struct{})
	observer := natstest.Connect(t, s.URL()).Conn()
	requests := must(observer.SubscribeSync("$JS.API.CONSUMER.MSG.NEXT.>"))
	ok(observer.FlushTimeout(testkit.Patience))
	roundTrip(t, s.URL(), func(o *fxqueue.Options) {
		o.Domain = "hub"
		o.Connect = []nats.Option{nats.CustomInboxPrefix("_mine"), nats.ClosedHandler(func(*nats.Conn) { close(closed) })}
	})
	testkit.Receive(t, closed)
	if reply := must(requests.NextMsg(testkit.Patience)).Reply; !strings.HasPrefix(reply, "_mine.") {
		t.Errorf("a pull used the inbox %s", reply)
	}

	a := newApp(t, s.URL(), consume(billing(succeed)), options(func(o *fxqueue.Options) { o.Domain, o.ConnectTimeout = "other", 3*time.Second }))
	wantError(t, a.Start(context.Background()), "NATS_JS_DOMAIN")
}

func TestASilentLastTryDoesNotHideWhyTheStartFailed(t *testing.T) {
	t.Parallel()
	s := natstest.Start(t)
	conn, first := natstest.Connect(t, s.URL()).Conn(), true
	must(conn.Subscribe("$JS.other.API.>", func(m *nats.Msg) {
		if first {
			first = false
			_ = m.RespondMsg(&nats.Msg{Header: nats.Header{"Status": {"503"}}}) // as the server says "no responders"
		}
	}))
	if err := conn.Flush(); err != nil {
		t.Fatal(err)
	}
	a := newApp(t, s.URL(), consume(billing(succeed)), options(func(o *fxqueue.Options) { o.Domain, o.ConnectTimeout = "other", 3*time.Second }))
	wantError(t, a.Start(context.Background()), "NATS_JS_DOMAIN")
}

func TestAConnectionThatAConstructorDialledIsClosedAfterAnEarlierHookFails(t *testing.T) {
	s, _ := setup(t)
	var conn *nats.Conn
	app := fx.New(fx.NopLogger, fx.Supply(zap.NewNop(), testbroker.URL(s.URL())), fxdrain.Module, draintest.Option,
		fx.Module("database", fx.Invoke(func(lc fx.Lifecycle) { lc.Append(fx.StartHook(func() error { return errDeclined })) })),
		fxqueue.Module, fx.Invoke(func(c *fxqueue.Client) { conn = c.Conn() }))
	ok(conn.FlushTimeout(testkit.Patience))
	if wantError(t, app.Start(t.Context()), errDeclined.Error()); !conn.IsClosed() {
		t.Error("the connection is still open")
	}
}

func TestAServerInLameDuckModeIsLeftOnceItsOneURLLeadsToAnother(t *testing.T) {
	t.Parallel()
	duck, other := natstest.StartConfig(t, `lame_duck_grace_period: "100s"`), natstest.Start(t)
	balancer, dials := natstest.NewProxy(t, duck.Addr()), &countingDialer{}
	a := start(t, balancer.URL(), subscribe(quotes(succeed)), options(func(o *fxqueue.Options) {
		o.Connect = []nats.Option{nats.SetCustomDialer(dials)}
	}))
	requester, atDuck := natstest.Connect(t, other.URL()).Conn(), natstest.Connect(t, duck.URL()).Conn()
	duck.BeginLameDuck()

	// With nowhere to go, leaving would only end the service sooner.
	testkit.Until(t, "it has looked for another server", func() bool { return dials.Load() > 2 })
	must(atDuck.Request("quotes.tea", nil, testkit.Patience))

	balancer.Point(other.Addr())
	a.awaitLog("left a NATS server")
	testkit.Until(t, "it answers on the other server", func() bool {
		_, err := requester.Request("quotes.tea", nil, testkit.Patience)
		return err == nil
	})
}

type countingDialer struct{ atomic.Int64 }

func (d *countingDialer) Dial(network, addr string) (net.Conn, error) {
	d.Add(1)
	return net.Dial(network, addr)
}
