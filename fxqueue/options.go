package fxqueue

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/fxgrace/fxgrace/fxqueue/internal/testbroker"
	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options configures the connection, and gives consumers their defaults.
// A zero field takes its default. A negative one is an error unless its comment
// gives it a meaning.
type Options struct {
	// URL is the broker, or several separated by commas.
	// Default nats://127.0.0.1:4222; NATS_URL.
	URL string `env:"NATS_URL"`
	// CredentialsFile is a .creds file. Default none; NATS_CREDS.
	CredentialsFile string `env:"NATS_CREDS"`
	// Token is an authentication token. Default none; NATS_TOKEN.
	Token string `env:"NATS_TOKEN"`
	// CAFile holds the authorities that the broker's certificate is checked
	// against, and turns TLS on. Default the system's; NATS_CA.
	CAFile string `env:"NATS_CA"`
	// CertFile is a client certificate. Default none; NATS_CERT.
	CertFile string `env:"NATS_CERT"`
	// KeyFile is the key of CertFile. Default none; NATS_KEY.
	KeyFile string `env:"NATS_KEY"`
	// Domain is the JetStream domain. Default none; NATS_JS_DOMAIN.
	Domain string `env:"NATS_JS_DOMAIN"`
	// Connect is applied after the fields above. Callbacks set here run beside
	// the module's own. Default none.
	Connect []nats.Option

	// ConnectTimeout is how long the start waits for the broker.
	// Default 10s; NATS_CONNECT_TIMEOUT.
	ConnectTimeout time.Duration `env:"NATS_CONNECT_TIMEOUT"`
	// OptionalCheck lets the app start, and stay ready, while the broker is down:
	// the "nats" check is only shown. Default false; NATS_OPTIONAL_CHECK.
	OptionalCheck bool `env:"NATS_OPTIONAL_CHECK"`

	// PublishTimeout is how long a publish is retried.
	// Default 10s; QUEUE_PUBLISH_TIMEOUT.
	PublishTimeout time.Duration `env:"QUEUE_PUBLISH_TIMEOUT"`
	// MaxPendingPublishes is how many messages of PublishAsync may be
	// unconfirmed at once. Default 1024; QUEUE_MAX_PENDING_PUBLISHES.
	MaxPendingPublishes int `env:"QUEUE_MAX_PENDING_PUBLISHES"`

	// DisableConsumers starts no Consumer and no Subscription, so that a one-off
	// command can share the service's wiring. Publishing and replay still work.
	// Default false; QUEUE_DISABLE_CONSUMERS.
	DisableConsumers bool `env:"QUEUE_DISABLE_CONSUMERS"`
	// DisableHistory keeps no history of failed and redelivered messages. Every
	// earlier delivery is then taken for a failure, and a message that kills the
	// process is never set aside. Default false; QUEUE_DISABLE_HISTORY.
	DisableHistory bool `env:"QUEUE_DISABLE_HISTORY"`
	// ExitWhenHung stops the app, with a non-zero exit, when every worker of a
	// consumer or subscription ignores its timeout. Without it, only readiness
	// fails. Turn it off in the Options that a decorator is given: in a new
	// Options, false is unset. Default true; QUEUE_EXIT_WHEN_HUNG.
	ExitWhenHung bool `env:"QUEUE_EXIT_WHEN_HUNG"`

	// HandlerTimeout ends a handler's context. Negative lifts the limit.
	// Default 30s; QUEUE_HANDLER_TIMEOUT.
	HandlerTimeout time.Duration `env:"QUEUE_HANDLER_TIMEOUT"`
	// MaxAttempts is how many failures of the handler make a dead letter. Those
	// in an outage do not count. Negative retries for ever. Default 10; QUEUE_MAX_ATTEMPTS.
	MaxAttempts int `env:"QUEUE_MAX_ATTEMPTS"`
	// RetryDelay is the wait after the first failure. It doubles with each
	// one, less up to a quarter at random. Default 1s; QUEUE_RETRY_DELAY.
	RetryDelay time.Duration `env:"QUEUE_RETRY_DELAY"`
	// MaxRetryDelay is where the doubling stops. Default 5m; QUEUE_MAX_RETRY_DELAY.
	MaxRetryDelay time.Duration `env:"QUEUE_MAX_RETRY_DELAY"`
	// DeadLetterStream names the stream for dead letters, and is the first token
	// of their subjects. Default DEAD_LETTERS; QUEUE_DEAD_LETTER_STREAM.
	DeadLetterStream string `env:"QUEUE_DEAD_LETTER_STREAM"`

	defaulted bool // tells an ExitWhenHung that was turned off from one that was never set
}

func newOptions(testBroker testbroker.URL) (Options, error) {
	o, err := settings.FromEnv(Options{}.withDefaults())
	if testBroker != "" {
		// The environment describes some other broker.
		o.URL = string(testBroker)
		o.CredentialsFile, o.Token, o.CAFile, o.CertFile, o.KeyFile, o.Domain = "", "", "", "", "", ""
	}
	return o, err
}

func (o Options) withDefaults() Options {
	o.URL = cmp.Or(o.URL, nats.DefaultURL)
	o.ConnectTimeout = cmp.Or(o.ConnectTimeout, 10*time.Second)
	o.PublishTimeout = cmp.Or(o.PublishTimeout, 10*time.Second)
	o.MaxPendingPublishes = cmp.Or(o.MaxPendingPublishes, 1024)
	o.ExitWhenHung, o.defaulted = o.ExitWhenHung || !o.defaulted, true
	o.HandlerTimeout = cmp.Or(o.HandlerTimeout, 30*time.Second)
	o.MaxAttempts = cmp.Or(o.MaxAttempts, 10)
	o.RetryDelay = cmp.Or(o.RetryDelay, time.Second)
	o.MaxRetryDelay = cmp.Or(o.MaxRetryDelay, 5*time.Minute)
	o.DeadLetterStream = cmp.Or(o.DeadLetterStream, "DEAD_LETTERS")
	return o
}

func (o Options) validate() error {
	err := errors.Join(
		notNegative("Options.ConnectTimeout (NATS_CONNECT_TIMEOUT)", o.ConnectTimeout),
		notNegative("Options.PublishTimeout (QUEUE_PUBLISH_TIMEOUT)", o.PublishTimeout),
		notNegative("Options.MaxPendingPublishes (QUEUE_MAX_PENDING_PUBLISHES)", o.MaxPendingPublishes),
		notNegative("Options.RetryDelay (QUEUE_RETRY_DELAY)", o.RetryDelay),
		notNegative("Options.MaxRetryDelay (QUEUE_MAX_RETRY_DELAY)", o.MaxRetryDelay),
		checkPublicName("Options.DeadLetterStream (QUEUE_DEAD_LETTER_STREAM)", o.DeadLetterStream),
		settings.CheckUnits("Options", o),
	)
	if o.Domain != "" {
		err = errors.Join(err, checkPublicName("Options.Domain (NATS_JS_DOMAIN)", o.Domain))
	}
	if (o.CertFile == "") != (o.KeyFile == "") {
		err = errors.Join(err, errors.New("set both or neither of Options.CertFile (NATS_CERT) and Options.KeyFile (NATS_KEY)"))
	}
	return err
}

func notNegative[T int | time.Duration](field string, value T) error {
	if value < 0 {
		return fmt.Errorf("%s is %v: use a positive value, or leave it unset for the default", field, value)
	}
	return nil
}

// fields is the options for the log. It leaves out the URL and the token, which are or may hold secrets.
func (o Options) fields() []zap.Field {
	return []zap.Field{
		zap.String("credentialsFile", o.CredentialsFile),
		zap.String("caFile", o.CAFile),
		zap.String("certFile", o.CertFile),
		zap.String("domain", o.Domain),
		zap.Duration("connectTimeout", o.ConnectTimeout),
		zap.Bool("optionalCheck", o.OptionalCheck),
		zap.Duration("publishTimeout", o.PublishTimeout),
		zap.Int("maxPendingPublishes", o.MaxPendingPublishes),
		zap.Bool("disableConsumers", o.DisableConsumers),
		zap.Bool("disableHistory", o.DisableHistory),
		zap.Bool("exitWhenHung", o.ExitWhenHung),
		zap.Duration("handlerTimeout", o.HandlerTimeout),
		zap.Int("maxAttempts", o.MaxAttempts),
		zap.Duration("retryDelay", o.RetryDelay),
		zap.Duration("maxRetryDelay", o.MaxRetryDelay),
		zap.String("deadLetterStream", o.DeadLetterStream),
	}
}
