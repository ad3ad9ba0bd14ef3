package fxqueue

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"

	"github.com/fxgrace/fxgrace/fxqueue/internal/letters"
	"github.com/fxgrace/fxgrace/internal/redact"
)

// Handler returns the operator's routes, which speak JSON. Mount it at /queue/.
//
//	GET    /queue/
//	GET    /queue/consumers
//	POST   /queue/consumers/{stream}/{name}/pause
//	POST   /queue/consumers/{stream}/{name}/resume
//	GET    /queue/dead-letters?stream=&consumer=&state=&limit=&after=
//	DELETE /queue/dead-letters?stream=&consumer=&state=
//	POST   /queue/dead-letters/replay?stream=&consumer=
//	GET    /queue/dead-letters/{id}
//	DELETE /queue/dead-letters/{id}
//	POST   /queue/dead-letters/{id}/replay
//
// A pause is made on the server, so that it holds for all replicas and through
// their restarts, until any of them is asked to resume. The answer then has "scope":
// "all". If the server is older than 2.11, refuses or is away, the route falls back on
// [Client.Pause], and answers "scope": "replica" with a "note" that says why.
//
// It has no authentication of its own. Whoever reaches it can read messages,
// delete them and stop consumers, so wrap it in yours and keep it off the public port.
func (c *Client) Handler() http.Handler {
	o := operator{client: c, letters: c.DeadLetters()}
	mux := http.NewServeMux()
	var routes []object
	handle := func(pattern string, serve routeFunc, parameters ...string) {
		mux.Handle(pattern, route(serve, parameters...))
		routes = append(routes, object{"route": pattern, "parameters": append([]string{}, parameters...)})
	}
	handle("GET /queue/consumers", o.listConsumers)
	handle("POST /queue/consumers/{stream}/{name}/pause", o.steer(true))
	handle("POST /queue/consumers/{stream}/{name}/resume", o.steer(false))
	handle("GET /queue/dead-letters", o.listLetters, "stream", "consumer", "state", "limit", "after")
	handle("DELETE /queue/dead-letters", o.discardLetters, "stream", "consumer", "state")
	handle("POST /queue/dead-letters/replay", o.replayLetters, "stream", "consumer")
	handle("GET /queue/dead-letters/{id}", o.showLetter)
	handle("DELETE /queue/dead-letters/{id}", o.discardLetter)
	handle("POST /queue/dead-letters/{id}/replay", o.replayLetter)
	mux.Handle("GET /queue/{$}", route(func(*http.Request, url.Values) (object, error) { return object{"routes": routes}, nil }))
	// A web page must not reach a forwarded port through the operator's browser.
	return http.NewCrossOriginProtection().Handler(mux)
}

// operator serves the routes. It only translates: each calls one method of the public API.
type operator struct {
	client  *Client
	letters *DeadLetters
}

// object is a JSON response. One that comes with an error says what was done before it.
type object = map[string]any

type routeFunc func(*http.Request, url.Values) (object, error)

// route answers with what serve returns, for a request that has only the given parameters.
func route(serve routeFunc, parameters ...string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body object
		query, err := parseQuery(r.URL.RawQuery, parameters)
		if err == nil {
			body, err = serve(r, query)
		}
		if err != nil {
			if body == nil {
				body = object{}
			}
			body["error"] = redact.Error(err).Error()
		}
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		w.WriteHeader(httpStatus(err))
		_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
	})
}

// parseQuery is strict, since a filter that is mistyped or left empty would select more than was meant.
func parseQuery(raw string, parameters []string) (url.Values, error) {
	query, err := url.ParseQuery(raw)
	if err != nil {
		return nil, letters.Invalidf("the query is not valid: %w", err)
	}
	for name, values := range query {
		switch {
		case !slices.Contains(parameters, name):
			return nil, letters.Invalidf("there is no parameter %.40q: this route takes %q", name, parameters)
		case len(values) > 1:
			return nil, letters.Invalidf("the parameter %q is given more than once", name)
		case values[0] == "" && name != "after":
			return nil, letters.Invalidf("the parameter %q is empty: give it a value, or leave it out", name)
		}
	}
	return query, nil
}

func httpStatus(err error) int {
	switch {
	case err == nil:
		return http.StatusOK
	case errors.As(err, new(letters.ReplayError)): // first, since a handler may return any error
		return http.StatusUnprocessableEntity
	case errors.As(err, new(letters.InvalidError)):
		return http.StatusBadRequest
	case errors.Is(err, ErrLetterNotFound), errors.Is(err, ErrUnknownConsumer):
		return http.StatusNotFound
	case errors.Is(err, ErrLetterBusy):
		return http.StatusConflict
	case errors.Is(err, letters.ErrStopping):
		return http.StatusServiceUnavailable
	case errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	default:
		return http.StatusBadGateway
	}
}

func (o operator) listConsumers(*http.Request, url.Values) (object, error) {
	consumers := []object{}
	for _, s := range o.client.Consumers() {
		consumers = append(consumers, consumerObject(s))
	}
	return object{"consumers": consumers}, nil
}

// steer makes the route that pauses or resumes a consumer.
func (o operator) steer(pause bool) routeFunc {
	return func(r *http.Request, _ url.Values) (object, error) {
		c := o.client
		d, err := c.durableByArguments(r.PathValue("stream"), r.PathValue("name"))
		if err != nil {
			return nil, err
		}
		serverErr := c.setServerPause(r.Context(), d, pause)
		if !pause {
			c.setPause(d, "")
		} else if serverErr != nil {
			c.setPause(d, pausedByRequest)
		}
		body := consumerObject(c.statusOf(d))
		switch {
		case serverErr == nil:
			body["scope"] = "all"
		case !pause && pausedOnServer(d):
			return body, fmt.Errorf("the consumer stays paused on the server: %w", serverErr)
		default:
			body["scope"], body["note"] = "replica", "this reached only one replica, and a restart ends its pause: "+redact.Error(serverErr).Error()
		}
		return body, nil
	}
}

func filterOf(query url.Values) LetterFilter {
	return LetterFilter{Stream: query.Get("stream"), Consumer: query.Get("consumer"), State: LetterState(query.Get("state"))}
}

func (o operator) listLetters(r *http.Request, query url.Values) (object, error) {
	var limit int
	if text := query.Get("limit"); text != "" {
		var err error
		if limit, err = strconv.Atoi(text); err != nil || limit == 0 {
			return nil, letters.Invalidf("the limit is %.40q: use 1 to %d", text, letters.MaxPageSize)
		}
	}
	filter := filterOf(query)
	page, err := o.letters.List(r.Context(), filter, query.Get("after"), limit)
	if err != nil {
		return nil, err
	}
	listed := make([]object, len(page.Letters))
	for i, l := range page.Letters {
		listed[i] = letterObject(l)
	}
	body := object{"letters": listed}
	if page.Next != "" {
		body["next"] = page.Next
	}
	// Not an error, since the stream also holds the letters of other services.
	if len(listed) == 0 && filter.Stream+filter.Consumer != "" && !slices.ContainsFunc(o.client.Consumers(), func(s ConsumerStatus) bool {
		return cmp.Or(filter.Stream, s.Stream) == s.Stream && cmp.Or(filter.Consumer, s.Name) == s.Name
	}) {
		body["note"] = "no consumer of this app matches either: check the names against /queue/consumers"
	}
	return body, nil
}

func (o operator) showLetter(r *http.Request, _ url.Values) (object, error) {
	l, err := o.letters.Get(r.Context(), r.PathValue("id"))
	if err != nil {
		return nil, err
	}
	return wholeLetterObject(l), nil
}

func (o operator) discardLetter(r *http.Request, _ url.Values) (object, error) {
	if err := o.letters.Discard(r.Context(), r.PathValue("id")); err != nil {
		return nil, err
	}
	return object{"discarded": 1}, nil
}

func (o operator) discardLetters(r *http.Request, query url.Values) (object, error) {
	if r.ContentLength != 0 {
		return nil, letters.Invalidf("a filter in the body would be ignored: put it in the query")
	}
	discarded, err := o.letters.DiscardAll(r.Context(), filterOf(query))
	return object{"discarded": discarded}, err
}

func (o operator) replayLetter(r *http.Request, _ url.Values) (object, error) {
	if err := o.letters.Replay(r.Context(), r.PathValue("id")); err != nil {
		return nil, err
	}
	return object{"replayed": 1}, nil
}

func (o operator) replayLetters(r *http.Request, query url.Values) (object, error) {
	if !query.Has("stream") || !query.Has("consumer") {
		return nil, letters.Invalidf("give both the parameters stream and consumer, in the query")
	}
	result, err := o.letters.ReplayAll(r.Context(), query.Get("stream"), query.Get("consumer"))
	return object{"replayed": result.Replayed, "failed": result.Failed, "incomplete": result.Incomplete, "skipped": result.Skipped}, err
}
