package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

type order struct {
	ID       string `json:"id"`
	Item     string `json:"item"`
	Quantity int    `json:"quantity"`
}

// storedOrder is an order as GET /orders/{id} shows it.
type storedOrder struct {
	order
	// Deliveries counts the times that the consumer stored it: 1, unless a fault repeated the message.
	Deliveries int `json:"deliveries"`
}

var validID = regexp.MustCompile(`^[\w-]{1,64}$`)

// readOrder parses and validates an order, from a request or from a message.
func readOrder(r io.Reader) (order, error) {
	var o order
	dec := json.NewDecoder(transform.NewReader(r, textunicode.BOMOverride(encoding.UTF8Validator)))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&o); err != nil {
		return o, fmt.Errorf(`expected JSON such as {"item":"tea","quantity":2}: %w`, err)
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return o, errors.Join(errors.New("expected one order and nothing after it"), err)
	}
	o.Item = strings.TrimSpace(o.Item)
	switch {
	case o.Item == "" || utf8.RuneCountInString(o.Item) > 200 || strings.ContainsFunc(o.Item, unicode.IsControl):
		return o, errors.New("item must be one line of 1 to 200 characters")
	case o.Quantity < 1 || o.Quantity > 1000:
		return o, errors.New("quantity must be from 1 to 1000")
	}
	return o, nil
}

// readOrderWithID is for an order from another system, which has chosen its id.
func readOrderWithID(data []byte) (order, error) {
	o, err := readOrder(bytes.NewReader(data))
	if err == nil && !validID.MatchString(o.ID) {
		err = errors.New("id must be 1 to 64 letters, digits, dashes or underscores")
	}
	return o, err
}
