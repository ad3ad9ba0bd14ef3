// Package exchange guards one request, so that its client gets one whole answer or a
// failure that it can see, whatever the handler does. It enforces a route's timeout and
// body limit, recovers panics, and ends streams at a stop. It does not route, admit or
// buffer: a [Policy] goes in, and the caller's [Admission] hears how the request ended.
//
// # One guard, outside the middleware
//
//	net/http ─ response ─ middleware ─ router ─ call ─ handler
//	           └──────────── one exchange ───────────┘
//
// The response owns net/http's writer, and lends it out for one write at a time. So a
// timer can send a 504 while the handler still runs, and never has to pass through
// middleware, which is not written for a second goroutine. That 504 has the headers that
// middleware had set when the route began.
//
// The call stands between the middleware and the handler, and sees to it that middleware
// learns what the client got. It holds the handler's status back until there is a body,
// drops what the handler writes too late, and shows middleware the 504 when the handler
// returns. A refusal or a panic can wait until then, so its answer goes through the
// middleware like any other.
//
// # Timeouts and streams
//
// A route's own timeout is a deadline. The server's default one is for a handler that
// hangs, so each write moves it on. A call that hijacks its connection or begins an event
// stream becomes a stream: the default timeout ends, it trades its slot for a stream's,
// and a stop cuts it if it outlasts a grace.
//
// # Nested exchanges
//
// Middleware may give the route a writer that is not for this response, as a cache or
// http.TimeoutHandler does, or may call it twice. The route then gets a nested exchange,
// whose response guards that writer.
//
// # Locks and goroutines
//
// exchange.mu guards the state of both the response and the call. It is held while an
// answer of ours is written, and never while a handler's write waits for the client: that
// holds response.writing, which is taken after mu. A body has a lock for its reads, and a
// nested exchange takes its own locks before those of the outer one.
//
// On HTTP/1 everything runs on net/http's goroutine, and only timers run beside it. An
// HTTP/2 response ends only when net/http's goroutine returns, so there the middleware and
// the handler share a goroutine of their own, as does the handler of a nested exchange.
// A hijacked connection that outlives its handler has one that follows it. Each of these
// holds the request's [Admission], through which a drain waits for it.
package exchange
