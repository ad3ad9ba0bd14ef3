// Package subject checks and matches NATS subjects, and the names that become
// tokens of them. It is text handling only, and asks no server.
package subject

import (
	"fmt"
	"strings"
	"unicode"
)

// maxLength keeps a protocol line within the server's default of 4 KiB. The
// server answers a longer one by closing the connection for good.
const maxLength = 3 << 10

// Unprintable says whether r would break a line of the NATS protocol.
func Unprintable(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }

// CheckName checks a name that becomes one token of a subject.
func CheckName(field, name string) error {
	if name == "" || len(name) > 255 || strings.ContainsAny(name, `.*>/\`) || strings.ContainsFunc(name, Unprintable) {
		return fmt.Errorf(`%s is %.300q: use 1 to 255 bytes with no space and none of . * > / \`, field, name)
	}
	return nil
}

// Check checks a subject to publish to, or with wildcards one to subscribe to.
func Check(subject string, wildcards bool) error {
	if len(subject) > maxLength {
		return fmt.Errorf("the subject has %d bytes, and the limit is %d", len(subject), maxLength)
	}
	if strings.Contains("."+subject, ".>.") {
		return fmt.Errorf("the subject %q is not valid: the wildcard > must come last", subject)
	}
	for token := range strings.SplitSeq(subject, ".") {
		switch {
		case token == "" || strings.ContainsFunc(token, Unprintable):
			return fmt.Errorf("the subject %q is not valid: use words without spaces, separated by single dots", subject)
		case !wildcards && (token == "*" || token == ">"):
			return fmt.Errorf("the subject %q has a wildcard, which only a subscriber may use", subject)
		}
	}
	return nil
}

// CheckArgument is CheckName for an operator's call, in words that JSON does not escape.
func CheckArgument(what, name string) error {
	if CheckName(what, name) != nil {
		return fmt.Errorf("%s %.80q is not a name: give one exact name, with no wildcard, dot, slash or space", what, name)
	}
	return nil
}
