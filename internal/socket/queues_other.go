//go:build !linux

package socket

import "net"

// QueuesOf knows nothing here, so a connection lingers only while its client talks.
func QueuesOf(net.Conn) Queues { return Queues{} }

// HungUp cannot tell here, so only a read or a write finds a hang-up.
func HungUp(net.Conn) bool { return false }

// Acked knows nothing here.
func Acked(net.Conn) int64 { return 0 }
