package fxgrpc

import "net"

// Listener returns the listener of a server that has started.
func (s *Server) Listener() net.Listener { return s.currentListener().Listener }
