package fxops

import (
	"errors"
	"strings"
	"unicode"

	"github.com/fxgrace/fxgrace/internal/settings"
)

// Options configures [Module]. The port's address is in fxhttp.AdminOptions.
type Options struct {
	// Token turns on the operator's routes, and is their bearer token. Space around it, such
	// as a file's last newline, is dropped. Default none; ADMIN_TOKEN.
	Token string `env:"ADMIN_TOKEN"`
}

func newOptions() (Options, error) { return settings.FromEnv(Options{}) }

// token returns the token that was meant. It refuses one that came with more than itself,
// since the person on call would otherwise find that out from a 401 during an incident.
func (o Options) token() (string, error) {
	token := trim(o.Token)
	switch {
	case strings.HasPrefix(token, "$(") || strings.HasPrefix(token, "${"):
		return "", errors.New("fxops: ADMIN_TOKEN is a reference that was never expanded, which anyone could guess: set it to the secret itself")
	case strings.ContainsFunc(token, func(r rune) bool { return !unicode.IsPrint(r) || strings.ContainsRune(` "'“”‘’`, r) }):
		return "", errors.New("fxops: ADMIN_TOKEN must be one word with no quotes or hidden characters, such as the output of `openssl rand -hex 32`")
	}
	return token, nil
}

// trim drops space, and the byte order mark with which some editors begin a file.
func trim(token string) string { return strings.TrimSpace(strings.TrimPrefix(token, "\ufeff")) }
