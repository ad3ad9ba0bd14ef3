package main

import (
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/caarlos0/env/v11"
)

// config is the service's own settings. The modules read theirs by themselves.
type config struct {
	// DataDir holds SQLite's and the embedded NATS server's files.
	DataDir string `env:"DATA_DIR" envDefault:"data"`
	// DatabaseURL selects PostgreSQL in place of SQLite.
	DatabaseURL string `env:"DATABASE_URL"`
	// NATSURL selects a real broker in place of the embedded one.
	NATSURL string `env:"NATS_URL"`
	// RedisURL adds a cache.
	RedisURL string `env:"REDIS_URL"`
	// RetentionDays is how long an order is kept. Zero is for ever.
	RetentionDays uint16 `env:"RETENTION_DAYS"`
	// ReportTime stands for the work that makes a real report slow.
	ReportTime time.Duration `env:"REPORT_TIME" envDefault:"2s"`
}

func newConfig(environ []string) (config, error) {
	vars := env.ToMap(environ)
	for name, value := range vars {
		vars[name] = strings.TrimSpace(value) // a secret made with echo ends in a newline
	}
	cfg, err := env.ParseAsWithOptions[config](env.Options{Environment: vars})
	if bad, ok := errors.AsType[env.ParseError](err); ok { // it names the field, and people know the variable
		field, _ := reflect.TypeFor[config]().FieldByName(bad.Name)
		return cfg, fmt.Errorf("%s: %w", field.Tag.Get("env"), bad.Err)
	}
	return cfg, err
}
