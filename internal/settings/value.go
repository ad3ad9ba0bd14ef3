package settings

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// Lookup returns a variable without the space around it, or the byte order mark of the file that
// it came from. It refuses a value that an env file, an editor or a template has damaged, with
// an error that gives the cause and not the value.
func Lookup(name string) (string, error) {
	raw := os.Getenv(name)
	value := strings.TrimSpace(strings.TrimPrefix(raw, "\ufeff"))
	var problem string
	switch hidden := invisible.FindString(value); {
	case comment.MatchString(raw):
		problem = `seems to end in a comment, which would be taken as part of its value: move the "#" and what follows to a line of its own`
	case quoted.MatchString(value):
		problem = "is in quotes, which would be taken as part of its value: remove them, since Docker's --env-file and Compose's lists do not"
	case hidden != "":
		problem = fmt.Sprintf("holds the invisible character %U: type it again, and save its file as plain UTF-8", []rune(hidden)[0])
	case placeholder.MatchString(value):
		problem = "holds a placeholder, such as ${NAME}, that nothing has filled in: check the template, and that what it names is set"
	case strings.HasPrefix(value, name+"="):
		problem = `begins with its own name: keep only what follows the "="`
	default:
		return value, nil
	}
	return "", fmt.Errorf("%s %s", name, problem)
}

var (
	comment     = regexp.MustCompile(`\s#|^#\s`)
	quoted      = regexp.MustCompile(`(?s)^(?:".*"|'.*'|[“”„].*[“”]|[‘’].*[‘’])$`)
	invisible   = regexp.MustCompile(`[\p{Cf}\x01-\x08\x0e-\x1f\x7f]`)
	placeholder = regexp.MustCompile(`\$\{[A-Z_][A-Z0-9_]+(?::?[-?][^}]*)?\}|\$\([A-Z_][A-Z0-9_]+\)|^\$[A-Z]+_[A-Z0-9_]+$|^\{\{.*\}\}$|^<no value>$`)
)

// Quote is a refused text value as an error may give it. A long one may be a secret
// that was put into the wrong variable, so only its length is given.
func Quote(value string) string {
	if len(value) > 16 {
		return fmt.Sprintf("a value of %d bytes (not shown)", len(value))
	}
	return strconv.Quote(value)
}
