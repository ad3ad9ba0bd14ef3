package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"unicode"
)

// maxBodyFile bounds memory, since each client holds a copy of the body.
const maxBodyFile = 16 << 20

// completeRequest works out the request from its flags, once all have been read.
func (c *config) completeRequest() error {
	if err := cmp.Or(c.readBodyFile(), c.parseHeaders()); err != nil {
		return err
	}
	untypedJSON := json.Valid([]byte(c.body)) && c.header.Get("Content-Type") == ""
	if c.protocol == grpc {
		switch {
		case c.method != "" && c.method != http.MethodPost || !grpcMethod.MatchString(c.path):
			return errors.New("with -protocol grpc, -request is a method's full name, such as /shop.Orders/Place")
		case c.stream != "" && !grpcMethod.MatchString(c.stream):
			return errors.New("with -protocol grpc, -stream is the full name of a method that streams, such as /grpc.health.v1.Health/Watch")
		case untypedJSON && strings.HasPrefix(c.body, "{"):
			return errors.New("a gRPC body is a protobuf message, not JSON: make it with protoc --encode, and give it with -body-file")
		}
		c.method = http.MethodPost
		return nil
	}
	if untypedJSON {
		c.header.Set("Content-Type", "application/json")
	}
	if c.body != "" {
		c.method = cmp.Or(c.method, http.MethodPost)
	}
	c.method = cmp.Or(c.method, http.MethodGet)
	return nil
}

func (c *config) readBodyFile() error {
	if c.bodyFile == "" {
		return nil
	}
	if c.body != "" {
		return errors.New("give -body or -body-file, not both")
	}
	file, err := os.Open(c.bodyFile)
	if err != nil {
		return fmt.Errorf("-body-file: %w", err)
	}
	defer file.Close()
	body, err := io.ReadAll(io.LimitReader(file, maxBodyFile+1))
	if err != nil {
		return fmt.Errorf("-body-file: %w", err)
	}
	if len(body) > maxBodyFile {
		return fmt.Errorf("-body-file is larger than %d MiB", maxBodyFile>>20)
	}
	c.body = string(body)
	return nil
}

func (c *config) parseHeaders() error {
	for i, line := range c.headerLines {
		name, value, found := strings.Cut(line, ":")
		name, value = strings.TrimSpace(name), strings.TrimSpace(value)
		if !found || !token.MatchString(name) || strings.ContainsFunc(value, unicode.IsControl) {
			return fmt.Errorf("-header number %d is not valid: give one 'Name: value' in quotes", i+1)
		}
		c.header.Add(name, value)
	}
	return nil
}

var grpcMethod = regexp.MustCompile(`^/[^/?]+/[^/?]+$`)

// token matches a method or the name of a header.
var token = regexp.MustCompile("^[-!#$%&'*+.^_`|~0-9A-Za-z]+$")

func (c *config) setRequest(s string) (err error) {
	switch words := strings.Fields(s); {
	case len(words) == 1 && !token.MatchString(words[0]):
		c.method = ""
		c.path, err = parsePath(words[0])
	case len(words) == 2 && token.MatchString(words[0]):
		c.method = strings.ToUpper(words[0])
		c.path, err = parsePath(words[1])
	default:
		err = errors.New("give a method and a path in quotes, such as 'POST /orders'")
	}
	return err
}

// setStream also takes a path in the form of -request, with GET before it.
func (c *config) setStream(s string) (err error) {
	words := strings.Fields(s)
	if len(words) == 2 && strings.EqualFold(words[0], http.MethodGet) {
		words = words[1:]
	}
	if len(words) != 1 {
		return errors.New("give the path of a stream that GET opens, such as /events")
	}
	c.stream, err = parsePath(words[0])
	return err
}

// parsePath supplies a missing first slash.
func parsePath(s string) (string, error) {
	if first, _, _ := strings.Cut(s, "/"); strings.Contains(first, ":") {
		return "", errors.New("give a path such as /orders, with no host or port: the drill talks only to the service that it starts")
	}
	s = "/" + strings.TrimPrefix(s, "/")
	_, err := url.ParseRequestURI(s)
	return s, err
}
