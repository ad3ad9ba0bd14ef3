package fxhttp

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"reflect"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/internal/serve"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options configures [Module]: the defaults, then the environment, then the
// app's fx.Decorate. Unless a field says otherwise, zero takes the default and
// a negative value lifts the limit.
type Options struct {
	// Addr is the host and port to listen on, a port alone, or "systemd:NAME" for
	// a socket that systemd holds. Default ":8080"; HTTP_ADDR, else PORT.
	Addr string `env:"HTTP_ADDR"`
	// Listener is served in place of Addr, and closed by the stop or a failed start.
	Listener net.Listener `env:"-"`

	// TLSCertFile and TLSKeyFile name PEM files that turn on TLS and HTTP/2. They
	// are reloaded when they change. Default none; HTTP_TLS_CERT_FILE, HTTP_TLS_KEY_FILE.
	TLSCertFile string `env:"HTTP_TLS_CERT_FILE"`
	TLSKeyFile  string `env:"HTTP_TLS_KEY_FILE"`
	// TLSConfig turns on TLS and HTTP/2. The files' certificate is added to a copy of it.
	TLSConfig *tls.Config `env:"-"`
	// UnencryptedHTTP2 also accepts HTTP/2 without TLS, from clients that know to
	// use it. Default false; HTTP_UNENCRYPTED_HTTP2.
	UnencryptedHTTP2 bool `env:"HTTP_UNENCRYPTED_HTTP2"`

	// ReadHeaderTimeout is the time to receive a request's headers.
	// Default 10s; HTTP_READ_HEADER_TIMEOUT.
	ReadHeaderTimeout time.Duration `env:"HTTP_READ_HEADER_TIMEOUT"`
	// ReadTimeout is the time to receive a whole request. A longer
	// [Route.Timeout] extends it, and it does not apply to a stream; see [Route.Stream].
	// Default 30s; HTTP_READ_TIMEOUT.
	ReadTimeout time.Duration `env:"HTTP_READ_TIMEOUT"`
	// IdleTimeout is how long a connection may wait for its next request. Keep it
	// above the proxy's. Default 620s; HTTP_IDLE_TIMEOUT.
	IdleTimeout time.Duration `env:"HTTP_IDLE_TIMEOUT"`
	// RequestTimeout is how long a handler has to begin its response, and then for each next
	// write. After that its context is cancelled and its client gets a 504, or a cut. A stream
	// is free of it, so it is not the context's Deadline. Default 25s; HTTP_REQUEST_TIMEOUT.
	RequestTimeout time.Duration `env:"HTTP_REQUEST_TIMEOUT"`
	// WriteStallTimeout is how long a client has to take 64 KiB of a response, or 512 KiB
	// of a file, on a route with no Timeout of its own. It also bounds a stalled HTTP/2
	// connection. Default 30s; HTTP_WRITE_STALL_TIMEOUT.
	WriteStallTimeout time.Duration `env:"HTTP_WRITE_STALL_TIMEOUT"`

	// MaxHeaderBytes limits the request line and headers (431), give or take
	// net/http's 4 KiB. It cannot be lifted. Default 64 KiB; HTTP_MAX_HEADER_BYTES.
	MaxHeaderBytes int `env:"HTTP_MAX_HEADER_BYTES"`
	// MaxBodyBytes limits a request's body (413). Default 1 MiB; HTTP_MAX_BODY_BYTES.
	MaxBodyBytes int64 `env:"HTTP_MAX_BODY_BYTES"`
	// MaxInFlight limits the ordinary requests handled at once (503).
	// Default 10,000; HTTP_MAX_IN_FLIGHT.
	MaxInFlight int `env:"HTTP_MAX_IN_FLIGHT"`
	// MaxStreams limits the streams open at once (503); see [Route.Stream].
	// Default 10,000; HTTP_MAX_STREAMS.
	MaxStreams int `env:"HTTP_MAX_STREAMS"`
	// MaxConnections limits open connections. At the limit the oldest idle ones are
	// closed to make room. Default the process's descriptor limit, less a quarter
	// (from 64 to 4,096) for pools and the admin port; HTTP_MAX_CONNECTIONS.
	MaxConnections int `env:"HTTP_MAX_CONNECTIONS"`
	// Adaptive refuses requests (503) while a route's backend or the CPU is
	// overloaded, with no number to tune. The fixed limits stay as ceilings.
	// Default true; HTTP_ADAPTIVE.
	Adaptive bool `env:"HTTP_ADAPTIVE"`

	// QuietPeriod keeps the listener open past the drain's delay, until no new
	// connection has brought a request for this long. Zero is no wait.
	// Default 1s; HTTP_QUIET_PERIOD.
	QuietPeriod time.Duration `env:"HTTP_QUIET_PERIOD" zero:"ok"`
	// IdleGrace is how long idle connections stay usable once the listener has
	// closed. Zero is no wait. Default 5s; HTTP_IDLE_GRACE.
	IdleGrace time.Duration `env:"HTTP_IDLE_GRACE" zero:"ok"`
	// StreamGrace is how long after the drain's delay the contexts of streams are
	// cancelled. [Draining] tells them within the first half of it. Zero is no wait.
	// Default 5s; HTTP_STREAM_GRACE.
	StreamGrace time.Duration `env:"HTTP_STREAM_GRACE" zero:"ok"`

	// ErrorBody renders each error that this package answers with. ctx has the
	// request's values. The default is the JSON form of e.
	ErrorBody func(ctx context.Context, e Error) (contentType string, body []byte) `env:"-"`
}

const defaultAddr = ":8080"

func newOptions(seq *fxdrain.Sequence) (Options, error) {
	defaults := Options{Adaptive: true, QuietPeriod: time.Second, IdleGrace: 5 * time.Second, StreamGrace: 5 * time.Second}
	port, err := settings.Lookup("PORT")
	if err != nil {
		return Options{}, err
	}
	defaults.Addr = port
	o, err := settings.FromEnv(defaults.withDefaults())
	if seq.UnderTest() {
		o.Addr = serve.TestAddr
	}
	return o, err
}

func (o Options) withDefaults() Options {
	o.Addr = serve.HostPort(cmp.Or(o.Addr, defaultAddr))
	o.ReadHeaderTimeout = cmp.Or(o.ReadHeaderTimeout, 10*time.Second)
	o.ReadTimeout = cmp.Or(o.ReadTimeout, 30*time.Second)
	o.IdleTimeout = cmp.Or(o.IdleTimeout, 620*time.Second)
	o.RequestTimeout = cmp.Or(o.RequestTimeout, 25*time.Second)
	o.WriteStallTimeout = cmp.Or(o.WriteStallTimeout, 30*time.Second)
	o.MaxHeaderBytes = cmp.Or(o.MaxHeaderBytes, 64<<10)
	o.MaxBodyBytes = cmp.Or(o.MaxBodyBytes, 1<<20)
	o.MaxInFlight = cmp.Or(o.MaxInFlight, 10_000)
	o.MaxStreams = cmp.Or(o.MaxStreams, 10_000)
	if o.ErrorBody == nil {
		o.ErrorBody = jsonBody
	}
	return o
}

func (o Options) validate() error {
	var errs []error
	check := func(ok bool, problem string) {
		if !ok {
			errs = append(errs, errors.New("fxhttp: Options."+problem))
		}
	}
	check(o.MaxHeaderBytes > 0, "MaxHeaderBytes (HTTP_MAX_HEADER_BYTES) cannot be lifted: use a positive number")
	check(o.MaxConnections < serve.DescriptorLimit(),
		fmt.Sprintf("MaxConnections (HTTP_MAX_CONNECTIONS) must be below the process's limit of %d descriptors: unset it, or raise ulimit -n", serve.DescriptorLimit()))
	check(o.QuietPeriod >= 0, "QuietPeriod (HTTP_QUIET_PERIOD) is negative: use 0s for no wait")
	check(o.IdleGrace >= 0, "IdleGrace (HTTP_IDLE_GRACE) is negative: use 0s for no wait")
	check(o.StreamGrace >= 0, "StreamGrace (HTTP_STREAM_GRACE) is negative: use 0s for no wait")
	check((o.TLSCertFile == "") == (o.TLSKeyFile == ""),
		"TLSCertFile (HTTP_TLS_CERT_FILE) and TLSKeyFile (HTTP_TLS_KEY_FILE) go together: set both or neither")
	// A later error would show the key.
	check(!strings.Contains(o.TLSCertFile+o.TLSKeyFile, "-----BEGIN"),
		"TLSCertFile (HTTP_TLS_CERT_FILE) and TLSKeyFile (HTTP_TLS_KEY_FILE) take the paths of PEM files, not their contents")
	if c := o.TLSConfig; c != nil && o.TLSCertFile == "" {
		check(len(c.Certificates) > 0 || c.GetCertificate != nil || c.GetConfigForClient != nil,
			"TLSConfig has no certificate: give it one, or set TLSCertFile and TLSKeyFile")
	}
	return errors.Join(append(errs, settings.CheckUnits("fxhttp: Options", o))...)
}

func (o Options) usesTLS() bool { return o.TLSConfig != nil || o.TLSCertFile != "" }

// logFields lists the limits and waits.
func (o Options) logFields() []zap.Field {
	var fields []zap.Field
	for field, value := range reflect.ValueOf(o).Fields() {
		if value.CanInt() || value.Kind() == reflect.Bool {
			fields = append(fields, zap.Any(strings.ToLower(field.Name[:1])+field.Name[1:], value.Interface()))
		}
	}
	return fields
}
