package socket

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestAMissingRequestCostsOnlyItsOwnFigure(t *testing.T) {
	answers := map[uint]uint32{unix.SIOCINQ: 1, unix.SIOCOUTQ: 30, unix.SIOCOUTQNSD: 20}
	for missing, want := range map[uint]Queues{
		0:                {Unread: 1, Unacked: 30, Unsent: 20},
		unix.SIOCOUTQNSD: {Unread: 1, Unacked: 30, Unsent: 30},
		unix.SIOCOUTQ:    {Unread: 1},
		unix.SIOCINQ:     {Unacked: 30, Unsent: 20},
	} {
		got := askQueues(func(request uint) (uint32, error) {
			if request == missing {
				return 0, unix.ENOTTY
			}
			return answers[request], nil
		})
		if got != want {
			t.Errorf("without %#x: got %+v, want %+v", missing, got, want)
		}
	}
}
