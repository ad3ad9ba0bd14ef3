//go:build !linux

package socket

import "net"

// refuseNew has no means here, and nobody could act on being told so.
func refuseNew(net.Listener) error { return nil }

func hasBacklog(net.Listener) bool { return false }
