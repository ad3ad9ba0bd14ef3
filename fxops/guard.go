package fxops

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"strings"

	"github.com/fxgrace/fxgrace/fxhttp"
)

// guard keeps the operator's routes behind the token. It compares digests, so that
// the time it takes gives away neither the token nor its length.
type guard struct {
	on     bool
	digest [sha256.Size]byte
}

func newGuard(token string) *guard {
	return &guard{on: token != "", digest: sha256.Sum256([]byte(token))}
}

// route guards every method and every path below prefix.
func (g *guard) route(prefix string, next http.Handler) fxhttp.Route {
	if !g.on {
		return fxhttp.Route{Pattern: prefix, Handler: notFound("the operator's routes are off, since the service has no ADMIN_TOKEN")}
	}
	return fxhttp.Route{Pattern: prefix, Handler: fxhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		digest := sha256.Sum256([]byte(trim(token)))
		if !strings.EqualFold(scheme, "Bearer") || subtle.ConstantTimeCompare(digest[:], g.digest[:]) != 1 {
			w.Header().Set("WWW-Authenticate", "Bearer")
			return &fxhttp.Error{Status: http.StatusUnauthorized, Code: "unauthorized", Message: "send ADMIN_TOKEN as the bearer token"}
		}
		next.ServeHTTP(w, r)
		return nil
	})}
}

func notFound(why string) fxhttp.HandlerFunc {
	return func(http.ResponseWriter, *http.Request) error {
		return &fxhttp.Error{Status: http.StatusNotFound, Code: "not_found", Message: why}
	}
}
