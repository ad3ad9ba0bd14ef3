// Package headers has what the guard of a request does with a response's header map,
// which a handler, middleware and a timer may each have a claim on. It keeps no state.
package headers

import (
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
)

// Held is the headers as they were at a WriteHeader that is being held back. Under
// net/http later changes count only as trailers. It is a slice, which costs less than a map.
type Held []field

type field struct {
	name   string
	values []string
}

// Hold returns h as it is now.
func Hold(h http.Header) Held {
	held := make(Held, 0, len(h))
	for name, values := range h {
		held = append(held, field{name, values})
	}
	return held
}

// WriteHeader passes on the status with these headers, and then puts the later changes back.
func (held Held) WriteHeader(w http.ResponseWriter, status int) {
	h := w.Header()
	if len(h) != len(held) || slices.ContainsFunc(held, func(f field) bool { return !slices.Equal(h[f.name], f.values) }) {
		defer maps.Copy(h, maps.Clone(h))
		clear(h)
		for _, f := range held {
			h[f.name] = f.values
		}
	}
	w.WriteHeader(status)
}

// Copy copies headers so that the two maps share no slice.
func Copy(to, from http.Header) {
	for name, values := range from {
		to[name] = slices.Clone(values)
	}
}

// Same says whether a and b are one map.
func Same(a, b http.Header) bool {
	return reflect.ValueOf(a).UnsafePointer() == reflect.ValueOf(b).UnsafePointer()
}

// IsEventStream says whether h announces server-sent events.
func IsEventStream(h http.Header) bool {
	types := h["Content-Type"]
	if len(types) == 0 {
		return false
	}
	mediaType, _, _ := strings.Cut(types[0], ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}
