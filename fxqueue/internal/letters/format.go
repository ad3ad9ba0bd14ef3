package letters

import (
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fxgrace/fxgrace/internal/redact"
)

// Version 1 of the dead-letter format, which docs/dead-letters.md describes. Users
// keep letters for ever: add headers if need be, and change nothing else.
const (
	letterFormat = "1"

	headerFormat   = "Fxgrace-Format"
	headerLetter   = "Fxgrace-Letter"
	headerPart     = "Fxgrace-Part"
	headerParts    = "Fxgrace-Parts"
	headerStream   = "Fxgrace-Stream"
	headerConsumer = "Fxgrace-Consumer"
	headerSequence = "Fxgrace-Sequence"
	headerSubject  = "Fxgrace-Subject"
	headerAttempts = "Fxgrace-Attempts"
	headerError    = "Fxgrace-Error"

	// headerDomain names the JetStream domain in which the message failed, if that has a name.
	headerDomain = "Fxgrace-Domain"

	// Quarantined begins the stored error of a message that kept crashing the process.
	Quarantined = "quarantined without being run"

	versionLine  = "NATS/1.0\r\n"
	maxErrorText = 1024
)

// Message is a message that a consumer has given up on.
type Message struct {
	Stream, Consumer, Subject string
	Sequence                  uint64
	Stored                    uint64 // in Unix nanoseconds
	Attempts                  int
	Original                  []byte // from AppendOriginal
	Cause                     error
}

// Split makes the parts of m's letter, for a stream that takes messages of up to maxSize bytes.
func (m Message) Split(subject, domain string, maxSize int) []*nats.Msg {
	// The original headers go in the body, where the server does not act on
	// them. Half of each part is left for ours.
	bodies := slices.Collect(slices.Chunk(m.Original, max(maxSize/2, 1)))
	// The same on every attempt, so that the stream drops a second copy.
	name := fmt.Sprintf("%s.%s.%d.%d", m.Stream, m.Consumer, m.Sequence, m.Stored)
	text := errorText(m.Cause, min(maxErrorText, maxSize/8))

	parts := make([]*nats.Msg, len(bodies))
	for i, body := range bodies {
		id := fmt.Sprintf("%s.%d.%d", name, i+1, len(bodies))
		header := nats.Header{
			jetstream.MsgIDHeader: {id},
			headerFormat:          {letterFormat},
			headerLetter:          {name},
			headerPart:            {strconv.Itoa(i + 1)},
			headerParts:           {strconv.Itoa(len(bodies))},
			headerStream:          {m.Stream},
			headerConsumer:        {m.Consumer},
			headerSequence:        {strconv.FormatUint(m.Sequence, 10)},
			headerSubject:         {m.Subject},
			headerAttempts:        {strconv.Itoa(m.Attempts)},
			headerError:           {text},
		}
		if domain != "" {
			// A mirror in another domain has the same sequences and times, and its letters reach our stream too.
			header.Set(jetstream.MsgIDHeader, id+"."+domain)
			header.Set(headerDomain, domain)
		}
		parts[i] = &nats.Msg{Subject: subject, Data: body, Header: header}
	}
	return parts
}

// errorText puts an error on one line of at most limit bytes, without its secrets.
func errorText(err error, limit int) string {
	text := redact.Error(err).Error()
	text = strings.ToValidUTF8(text[:min(len(text), limit)], "")
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }), " ")
}

// AppendOriginal writes a message as NATS does: headers, an empty line, data.
func AppendOriginal(body []byte, msg *nats.Msg) []byte {
	names := make([]string, 0, 8)
	for name := range msg.Header {
		names = append(names, name)
	}
	slices.Sort(names)
	body = append(body, versionLine...)
	for _, name := range names {
		for _, value := range msg.Header[name] {
			body = append(append(append(append(body, name...), ": "...), value...), "\r\n"...)
		}
	}
	return append(append(body, "\r\n"...), msg.Data...)
}

// parseOriginal undoes AppendOriginal.
func parseOriginal(body []byte) (nats.Header, []byte, error) {
	const emptyLine = "\r\n\r\n"
	block, data, found := bytes.Cut(body, []byte(emptyLine))
	if !found || !bytes.HasPrefix(body, []byte(versionLine)) {
		return nil, nil, errors.New("the letter's body is damaged: it does not begin with NATS/1.0, headers and an empty line")
	}
	header, err := nats.DecodeHeadersMsg(body[:len(block)+len(emptyLine)])
	if err != nil {
		return nil, nil, fmt.Errorf("the letter's body is damaged: %w", err)
	}
	return header, data, nil
}

// partRef says where a part is stored, and which part it is.
type partRef struct {
	Sequence uint64 `json:"s"` // in the dead-letter stream
	Number   int    `json:"n"`
	Count    int    `json:"c"`
}

// letterKey is the same for all the parts of one letter.
func letterKey(part *jetstream.RawStreamMsg) uint64 {
	hash := fnv.New64a()
	_, _ = fmt.Fprintln(hash, part.Subject, part.Header.Get(headerLetter), part.Header.Get(headerDomain)) // a hash never fails
	return hash.Sum64()
}

// parsePart reads what a part says of itself and of its letter. After an error,
// the results hold as much as could be read.
func parsePart(part *jetstream.RawStreamMsg) (partRef, Letter, error) {
	header := part.Header
	ref := partRef{Sequence: part.Sequence}
	letter := Letter{Time: part.Time, Subject: header.Get(headerSubject), Error: header.Get(headerError)}
	_, place, _ := strings.Cut(part.Subject, ".")
	letter.Stream, letter.Consumer, _ = strings.Cut(place, ".")
	if format := header.Get(headerFormat); format != letterFormat {
		return ref, letter, fmt.Errorf("the letter has format %.20q, and this version reads %q", format, letterFormat)
	}

	name := header.Get(headerLetter)
	if stored, err := strconv.ParseInt(name[strings.LastIndex(name, ".")+1:], 10, 64); err == nil {
		letter.Published = time.Unix(0, stored).UTC()
	}
	var errs [4]error
	ref.Number, errs[0] = strconv.Atoi(header.Get(headerPart))
	ref.Count, errs[1] = strconv.Atoi(header.Get(headerParts))
	letter.Attempts, errs[2] = strconv.Atoi(header.Get(headerAttempts))
	letter.Sequence, errs[3] = strconv.ParseUint(header.Get(headerSequence), 10, 64)
	if err := errors.Join(errs[:]...); err != nil {
		return ref, letter, fmt.Errorf("the letter's headers are damaged: %w", err)
	}
	if ref.Number < 1 || ref.Number > ref.Count {
		return ref, letter, fmt.Errorf("the letter's headers are damaged: there is no part %d of %d", ref.Number, ref.Count)
	}
	if ref.Count == 1 {
		_, _, err := parseOriginal(part.Data)
		return ref, letter, err
	}
	return ref, letter, nil
}

// wholeCopy returns one of each part, in order, or nil if one is missing. A copy
// that was cut short and made again leaves some parts twice, perhaps split at
// another size, so only those split like the latest count.
func wholeCopy(parts []partRef) []partRef {
	count := parts[len(parts)-1].Count
	if count < 1 || count > len(parts) {
		return nil
	}
	whole := make([]partRef, count)
	for _, part := range parts {
		if part.Count == count && part.Number >= 1 && part.Number <= count {
			whole[part.Number-1] = part
		}
	}
	if slices.Contains(whole, partRef{}) {
		return nil
	}
	return whole
}
