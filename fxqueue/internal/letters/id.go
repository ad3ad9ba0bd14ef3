package letters

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// ID leads to a letter without an index. The key keeps it from leading to
// another letter in a stream that was made again. The mark keeps the ID of an
// incomplete letter from discarding it after its copy has been finished.
type ID struct {
	First      uint64 // the sequence of its first stored part
	Key        uint64 // the same for all its parts
	incomplete bool
}

const incompleteMark = "-incomplete"

func (id ID) String() string {
	text := fmt.Sprintf("%d-%016x", id.First, id.Key)
	if id.incomplete {
		text += incompleteMark
	}
	return text
}

// parseID accepts only what String writes.
func parseID(text string) (ID, error) {
	var id ID
	_, _ = fmt.Sscanf(text, "%d-%16x", &id.First, &id.Key) // what it cannot read fails the comparison
	id.incomplete = len(text) > len(id.String())
	if id.String() != text || id.First == 0 {
		return id, fmt.Errorf("%.80q is not a letter's ID: take one from the list of letters", text)
	}
	return id, nil
}

// cursor is the state of a scan. A page's Next is one, encoded.
type cursor struct {
	Subject string               `json:"subject"`
	Next    uint64               `json:"next"`           // the sequence to go on from
	Open    map[uint64][]partRef `json:"open,omitempty"` // by key, the letters that still lack parts
}

// encode returns text that is safe in a URL.
func (c cursor) encode() string {
	text, _ := json.Marshal(c) // strings and numbers cannot fail
	return base64.RawURLEncoding.EncodeToString(text)
}

// parseCursor undoes encode. It starts at the beginning if text is empty.
func parseCursor(text, subject string) (cursor, error) {
	c := cursor{Subject: subject, Next: 1}
	if text == "" {
		return c, nil
	}
	c.Subject = ""
	raw, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(raw, &c) != nil || c.Subject != subject || c.Next == 0 ||
		slices.ContainsFunc(slices.Collect(maps.Values(c.Open)), func(parts []partRef) bool { return len(parts) == 0 }) {
		return c, errors.New("the place to list after is not valid: use the Next of a page with the same stream and consumer")
	}
	return c, nil
}
