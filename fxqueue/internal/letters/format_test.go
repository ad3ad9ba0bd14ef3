package letters

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

func FuzzParsePart(f *testing.F) {
	f.Add("1", "ORDERS.billing.7.1700000000000000000", "1", "1", []byte("NATS/1.0\r\nTrace: 1\r\n\r\ndata"))
	f.Add("1", "", "2", "3", []byte("half"))
	f.Add("1", ".", "1", "9223372036854775807", []byte("NATS/1.0\r\n\r\n"))
	f.Add("1", "x", "-1", "-1", []byte("\r\n\r\n"))
	f.Add("1", "x", "1", "1", []byte("NATS/1.0 4\r\n\r\n"))
	f.Add("1", "x", "1", "1", []byte("NATS/1.0\r\n:\r\nno colon\r\n\r\n"))
	f.Add("2", "x", "1", "1", []byte{})
	f.Fuzz(func(t *testing.T, format, name, number, count string, body []byte) {
		ref, letter, err := parsePart(&jetstream.RawStreamMsg{Subject: "DEAD_LETTERS.ORDERS.billing", Sequence: 1, Data: body, Header: nats.Header{
			headerFormat: {format}, headerLetter: {name}, headerPart: {number}, headerParts: {count}, headerAttempts: {"1"}, headerSequence: {"7"},
		}})
		if letter.Stream != "ORDERS" || letter.Consumer != "billing" {
			t.Errorf("the letter is of %q and %q", letter.Stream, letter.Consumer)
		}
		whole := wholeCopy([]partRef{ref}) != nil
		if err == nil && whole != (ref.Count == 1) {
			t.Errorf("part %d of %d is whole: %v", ref.Number, ref.Count, whole)
		}
		if _, data, bodyErr := parseOriginal(body); err == nil && whole && bodyErr != nil || !bytes.HasSuffix(body, data) {
			t.Errorf("the body gave %q: %v", data, bodyErr)
		}
	})
}

// A letter comes back whole whatever its size, the order of its parts and their repeats.
func FuzzLetterRoundTrip(f *testing.F) {
	f.Add([]byte("data"), "declined", uint16(1000), uint64(1))
	f.Add([]byte("\r\n\r\nNATS/1.0\r\n\r\n\xff"), "two\r\nlines\xfe", uint16(8), uint64(2))
	f.Add([]byte{}, "", uint16(0), uint64(3))
	f.Fuzz(func(t *testing.T, data []byte, cause string, maxSize uint16, seed uint64) {
		sent := &nats.Msg{Data: data[:min(len(data), 2000)], Header: nats.Header{"Trace": {"1", "2"}, headerPart: {"9"}}}
		dead := Message{Stream: "ORDERS", Consumer: "billing", Sequence: 7, Stored: 1, Attempts: 3, Original: AppendOriginal(nil, sent), Cause: errors.New(cause)}
		parts := dead.Split("DEAD_LETTERS.ORDERS.billing", "", int(maxSize))
		random := rand.New(rand.NewPCG(seed, 0))
		parts = append(parts, parts[random.IntN(len(parts))])
		random.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })

		var refs []partRef
		for i, part := range parts {
			ref, letter, err := parsePart(&jetstream.RawStreamMsg{Subject: part.Subject, Sequence: uint64(i + 1), Header: part.Header, Data: part.Data})
			if err != nil || letter.Attempts != 3 || letter.Sequence != 7 || bytes.ContainsAny([]byte(letter.Error), "\r\n") {
				t.Fatalf("part %d gave %+v: %v", i, letter, err)
			}
			refs = append(refs, ref)
		}
		var body []byte
		for _, ref := range wholeCopy(refs) {
			body = append(body, parts[ref.Sequence-1].Data...)
		}
		if header, got, err := parseOriginal(body); err != nil || !bytes.Equal(got, sent.Data) || !reflect.DeepEqual(header, sent.Header) {
			t.Errorf("came back as %v %q: %v", header, got, err)
		}
	})
}

func FuzzLetterIDsAndCursors(f *testing.F) {
	const subject = "DEAD_LETTERS.*.*"
	f.Add(ID{42, 0xabc, false}.String())
	f.Add(ID{42, 0xabc, true}.String())
	f.Add("042-0000000000000ABC")
	f.Add(cursor{Subject: subject, Next: 9, Open: map[uint64][]partRef{1: {{1, 5, -2}}}}.encode())
	f.Add(cursor{Subject: subject, Next: 9, Open: map[uint64][]partRef{1: {}}}.encode())
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := parseID(text); err == nil && id.String() != text {
			t.Errorf("%q is a second name for %v", text, id)
		}
		cursor, err := parseCursor(text, subject)
		if err != nil {
			return
		}
		for _, parts := range cursor.Open {
			if whole := wholeCopy(parts); len(whole) > len(parts) {
				t.Errorf("%v made %v", parts, whole)
			}
		}
	})
}
