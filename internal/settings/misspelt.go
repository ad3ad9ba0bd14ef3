package settings

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/zap"
)

// Warn logs each variable of the environment whose name is nearly one of T's, and the name
// that was meant. That is no error, since it may be another program's. It never logs a value.
func Warn[T any](log *zap.Logger, _ T) {
	var ours []string
	for field := range reflect.TypeFor[T]().Fields() {
		if name := variableOf(field); name != "" {
			ours = append(ours, name)
		}
	}
	for _, entry := range os.Environ() {
		typed, _, _ := strings.Cut(entry, "=")
		if slices.Contains(ours, typed) || typed == natsCLIKey {
			continue
		}
		if meant := nearest(wordsOf(typed), ours); meant != "" {
			visible := strings.Trim(strconv.QuoteToASCII(typed), `"`)
			log.Warn("a variable is ignored, and may be misspelt", zap.String("variable", visible), zap.String("meant", meant))
		}
	}
}

// natsCLIKey belongs to the nats command, and is one letter from NATS_KEY.
const natsCLIKey = "NATS_NKEY"

// nearest returns the name that typed is the fewest slips from, or "" if none is close. A short
// name allows one slip, since two turn NATS_PORT into NATS_CERT. The first letter must be right.
func nearest(typed, names []string) (meant string) {
	fewest, letters := 3, strings.Join(typed, "")
	for _, name := range names {
		words := strings.Split(name, "_")
		want, allowed := strings.Join(words, ""), 1
		if len(want) >= 12 {
			allowed = 2
		}
		if len(letters) == 0 || letters[0] != want[0] || len(letters) > len(want)+allowed {
			continue
		}
		n := slips(letters, want)
		if slices.Equal(slices.Sorted(slices.Values(typed)), slices.Sorted(slices.Values(words))) {
			n = 0 // the words are right, if not their order
		}
		if n <= allowed && n < fewest {
			fewest, meant = n, name
		}
	}
	return meant
}

var (
	word = regexp.MustCompile(`[A-Z0-9]+`)
	// ourWord has what we call the words that people write another way. A unit belongs in
	// the value, and Docker's --env-file takes a shell's "export" for part of the name.
	ourWord = map[string]string{
		"ADDRESS": "ADDR", "CONNS": "CONNECTIONS", "CREDENTIALS": "CREDS",
		"MS": "", "SEC": "", "SECS": "", "SECONDS": "", "EXPORT": "",
	}
)

// wordsOf splits a name, whatever its case and its separators.
func wordsOf(name string) (words []string) {
	for _, w := range word.FindAllString(strings.ToUpper(name), -1) {
		if ours, known := ourWord[w]; !known {
			words = append(words, w)
		} else if ours != "" {
			words = append(words, ours)
		}
	}
	return words
}

// slips counts the letters that must be added, dropped, changed or swapped with a neighbour to turn a into b.
func slips(a, b string) int {
	d := make([][]int, len(a)+1) // d[i][j] is the count for a[:i] and b[:j]
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				d[i][j] = 1 + min(d[i-2][j-2], d[i-1][j], d[i][j-1])
			default:
				d[i][j] = 1 + min(d[i-1][j-1], d[i-1][j], d[i][j-1])
			}
		}
	}
	return d[len(a)][len(b)]
}
