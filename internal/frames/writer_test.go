package frames

import (
	"bytes"
	"net"
	"slices"
	"testing"
)

// recorder is a connection that keeps what is written to it.
type recorder struct {
	net.Conn
	written []byte
}

func (r *recorder) Write(p []byte) (int, error) {
	r.written = append(r.written, p...)
	return len(p), nil
}

// gaps parses whole frames, and returns the offsets at which a GOAWAY may be inserted.
func gaps(stream []byte) (offsets []int) {
	inBlock := false
	for at := 0; at+9 <= len(stream); {
		kind, flags := stream[at+3], stream[at+4]
		if at += 9 + int(stream[at])<<16 + int(stream[at+1])<<8 + int(stream[at+2]); at > len(stream) || kind == 7 {
			break
		}
		if kind == 1 || kind == 5 || kind == 9 {
			inBlock = flags&4 == 0
		}
		if !inBlock {
			offsets = append(offsets, at)
		}
	}
	return offsets
}

// FuzzAdvisory writes any bytes in any pieces. The advisory must appear once, at
// the first gap between frames where a write ends, and nothing else may change.
func FuzzAdvisory(f *testing.F) {
	frame := func(kind, flags byte, size int) []byte {
		return append([]byte{byte(size >> 16), byte(size >> 8), byte(size), kind, flags, 0, 0, 0, 1}, make([]byte, size)...)
	}
	settings, data := frame(4, 0, 6), frame(0, 0, 300)
	for _, due := range []uint8{0, 3, 15, 24, 29, 38, 50} {
		f.Add(slices.Concat(settings, frame(1, 0, 5), frame(9, 0, 0), frame(9, 4, 3), data), []byte{0}, due)
		f.Add(slices.Concat(settings, frame(5, 0, 4), frame(9, 4, 1), frame(7, 0, 8), data), []byte{4, 0, 1}, due)
	}
	f.Add(slices.Concat(settings, frame(0, 0, 1<<16+5), data), []byte{255, 0}, uint8(3))

	f.Fuzz(func(t *testing.T, stream, sizes []byte, dueAfter uint8) {
		if len(sizes) == 0 {
			return
		}
		wire := &recorder{}
		h, advisory := NewWriter(wire, Hooks{}), slices.Concat(GoAway(MaxStreamID, NoError), Ping("draining"))
		allowed, want, advised := gaps(stream), stream, false
		for i, at := 0, 0; at < len(stream); i++ {
			if i == int(dueAfter) {
				h.Insert(advisory)
				if advised = slices.Contains(allowed, at); advised {
					want = slices.Concat(stream[:at], advisory, stream[at:])
				}
			}
			end := min(at+1+int(sizes[i%len(sizes)]), len(stream))
			if n, err := h.Write(stream[at:end]); n != end-at || err != nil {
				t.Fatalf("wrote %d of %d bytes: %v", n, end-at, err)
			}
			if at = end; i >= int(dueAfter) && !advised && slices.Contains(allowed, at) {
				want, advised = slices.Concat(stream[:at], advisory, stream[at:]), true
			}
		}
		if !bytes.Equal(wire.written, want) {
			t.Errorf("the client gets\n%x, want\n%x", wire.written, want)
		}
	})
}
