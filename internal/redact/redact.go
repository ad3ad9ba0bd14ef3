// Package redact keeps credentials out of logs and errors. It masks the forms that it
// can recognise in any text, such as the password and the query's values in a URL, and is a
// safety net: a secret with no telling form passes through.
package redact

import (
	"fmt"
	"regexp"
	"strings"
)

const mask = "***"

// Error returns err without the credentials in its text.
func Error(err error) error {
	if err == nil {
		return nil
	}
	return redacted{err}
}

type redacted struct{ error }

func (r redacted) Error() string { return text(fmt.Sprint(r.error)) }
func (r redacted) Unwrap() error { return r.error }

// secrets matches the credentials that can be told without parsing a URL.
var secrets = regexp.MustCompile(`(?i:[^\s":]+:[^\s"]+(@(?:tcp|unix)\()` + // in MySQL's connection string
	`|(password\s*=\s*)(?:'[^']*'|"[^"]*"|[^\s&"]+))` + // in PostgreSQL's
	`|(\b|_|\\[nrt]|%0A)S[UAONCX][A-Z2-7]{50,}` + // an NKey seed, even after an escaped line break, or short of a few characters
	`|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*` + // a JWT
	`|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|$))`)

var (
	// urlWithAt matches from a scheme to the last "@" before a space or a quote.
	urlWithAt = regexp.MustCompile(`\w*://[^\s"]*@`)
	// nextURL finds the next of a list, such as one of brokers.
	nextURL = regexp.MustCompile(`[,;]\w+://`)

	// People leave "/" and "@" unescaped in passwords, so a URL cannot just be parsed.
	// These match how a URL begins if its "@" is in the path or the query. On the web
	// that is common. Elsewhere "user:1234/5@" is more likely than "host:1234/5@".
	plainWebURL   = regexp.MustCompile(`^(?:[^:@/?#]*|\[[^\]@]*\])(?::\d{1,5})?[/?#]`)
	plainOtherURL = regexp.MustCompile(`^[^:@/]*/|^[^:@/]*:\d{1,5}(?:/\w*)?\?\w+=`)
	// webUserinfo ends at the "@" before the path.
	webUserinfo = regexp.MustCompile(`^[^@]*@(?:[^/]*@)?`)
)

// urlWithQuery matches a URL or a path that has a query, or parameters in its fragment, and
// any "?name=", since errors quote malformed URLs too. In quotes, as net/http's errors have it, the
// query may hold spaces. Elsewhere it ends at a space, less the punctuation of the sentence around it.
var urlWithQuery = regexp.MustCompile(`"\w+://[^\s"?#]*\?(?:[^"\\\n]|\\.)+` +
	`|(?:/[^\s"?#]*(?:\?|#\w+=)|\?[\w.-]+=)[^\s"]*[^\s".,:;)'\\]`)

// text masks queries last, since a "?" may also be part of a password.
func text(s string) string {
	s = urlWithAt.ReplaceAllStringFunc(s, maskURLs)
	s = secrets.ReplaceAllString(s, "${2}${3}"+mask+"${1}")
	return urlWithQuery.ReplaceAllStringFunc(s, maskQuery)
}

// maskQuery masks every value, since APIs give their keys all kinds of names.
func maskQuery(url string) string {
	start := strings.IndexAny(url, "?#") + 1
	parameters := strings.Split(url[start:], "&")
	for i, parameter := range parameters {
		if name, value, _ := strings.Cut(parameter, "="); strings.Trim(value, "=") != "" {
			parameters[i] = name + "=" + mask
		} else {
			parameters[i] = mask // a bare token, perhaps with base64's padding
		}
	}
	return url[:start] + strings.Join(parameters, "&")
}

// maskURLs masks each URL in a word, which may be a list or have one in its query.
func maskURLs(word string) string {
	var out strings.Builder
	for _, url := range splitList(word) {
		for {
			before, rest, found := strings.Cut(url, "://")
			if out.WriteString(before); !found {
				break
			}
			out.WriteString("://")
			if at := endOfCredentials(before, rest); at >= 0 {
				out.WriteString(mask)
				rest = rest[at:]
			}
			url = rest
		}
	}
	return out.String()
}

func splitList(word string) (urls []string) {
	from := 0
	for _, at := range nextURL.FindAllStringIndex(word, -1) {
		urls, from = append(urls, word[from:at[0]]), at[0]
	}
	return append(urls, word[from:])
}

// endOfCredentials returns the index of the "@" that ends them in rest, or -1.
func endOfCredentials(scheme, rest string) int {
	scheme = strings.ToLower(scheme)
	switch web := strings.HasSuffix(scheme, "http") || strings.HasSuffix(scheme, "https"); {
	case web && plainWebURL.MatchString(rest), !web && plainOtherURL.MatchString(rest):
		return -1
	case web:
		return len(webUserinfo.FindString(rest)) - 1
	default:
		return strings.LastIndexByte(rest, '@')
	}
}
