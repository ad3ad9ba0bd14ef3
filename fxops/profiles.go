package fxops

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"strconv"
	"time"

	"github.com/fxgrace/fxgrace/fxhttp"
)

// maxSeconds bounds a recording, which slows the service for as long as it runs.
const maxSeconds = 600

// profiles serves the runtime's profiles at net/http/pprof's paths. It leaves out
// cmdline, which may hold secrets, and symbol, which Go's profiles do not need.
func profiles() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /debug/pprof/{$}", listProfiles)
	mux.Handle("GET /debug/pprof/profile", recording(30, pprof.StartCPUProfile, pprof.StopCPUProfile))
	mux.Handle("GET /debug/pprof/trace", recording(1, trace.Start, trace.Stop))
	mux.Handle("GET /debug/pprof/{name}", fxhttp.HandlerFunc(snapshot))
	return mux
}

func listProfiles(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprint(w, "profile?seconds=30\ntrace?seconds=1\n")
	for _, p := range pprof.Profiles() {
		fmt.Fprintln(w, p.Name())
	}
}

// snapshot writes a profile that the runtime keeps anyway: as text with debug=1 or 2,
// and after a garbage collection with gc=1.
func snapshot(w http.ResponseWriter, r *http.Request) error {
	profile := pprof.Lookup(r.PathValue("name"))
	if profile == nil {
		return notFound("there is no such profile: /debug/pprof/ lists them")(w, r)
	}
	if r.URL.Query().Has("seconds") {
		return badRequest("only profile and trace take seconds: fetch this one twice, and compare with `go tool pprof -base`")
	}
	debug, err := number(r, "debug", 0, 0, 2)
	if err != nil {
		return err
	}
	if r.URL.Query().Get("gc") == "1" {
		runtime.GC()
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	if debug > 0 {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	}
	_ = profile.WriteTo(w, debug) // fails only if the client has gone
	return nil
}

// recording runs a recorder for the seconds that are asked for, or until the client leaves.
// When the port is about to close it answers with what it has, which then shows the whole stop.
func recording(defaultSeconds int, start func(io.Writer) error, stop func()) fxhttp.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) error {
		seconds, err := number(r, "seconds", defaultSeconds, 1, maxSeconds)
		if err != nil {
			return err
		}
		w.Header().Set("Content-Type", "application/octet-stream")
		if err := start(w); err != nil { // the runtime allows one at a time
			return &fxhttp.Error{Status: http.StatusConflict, Code: "busy", Message: err.Error()}
		}
		defer stop()
		select {
		case <-time.After(time.Duration(seconds) * time.Second):
		case <-fxhttp.Draining(r.Context()):
		case <-r.Context().Done():
		}
		return nil
	}
}

// number reads a parameter of the query.
func number(r *http.Request, name string, fallback, least, most int) (int, error) {
	query := r.URL.Query()
	if !query.Has(name) {
		return fallback, nil
	}
	n, err := strconv.Atoi(query.Get(name))
	if err != nil || n < least || n > most {
		return 0, badRequest(fmt.Sprintf("%s must be a whole number from %d to %d", name, least, most))
	}
	return n, nil
}

func badRequest(why string) error {
	return &fxhttp.Error{Status: http.StatusBadRequest, Code: "bad_request", Message: why}
}
