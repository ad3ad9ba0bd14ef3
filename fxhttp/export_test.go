package fxhttp

// Held adds up every count of work in progress, each of which is zero at rest.
func (s *Server) Held() (n int64) {
	a := s.dispatcher.admission
	counts := []int64{a.requests.Used(), a.streams.Used(), a.middleware.Used(), s.dispatcher.front.Endpoint.Own.Used()}
	for _, e := range s.dispatcher.router.endpoints() {
		counts = append(counts, e.Own.Used())
	}
	for _, count := range counts {
		n += max(count, -count)
	}
	return n
}

// Connections is how many the server has open.
func (s *Server) Connections() int { return s.conns.Len() }

// ListenerClosed tells when the server accepts no more. Dialling to find out
// could reach another test's server, and would count as traffic.
func (s *Server) ListenerClosed() <-chan struct{} { return s.listener.Done() }

// Crowded says whether a new connection waits for room.
func (s *Server) Crowded() bool { return s.conns.Crowded() }

// ProbeURL is what Probe would ask, so that a test of the defaults need not dial them.
var ProbeURL = probeURL
