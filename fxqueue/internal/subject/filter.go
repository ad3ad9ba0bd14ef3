package subject

import (
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// Filter is a sorted list of subject patterns. An empty one passes everything.
type Filter []string

// FilterOf joins the two fields in which a durable can have its filter.
func FilterOf(c jetstream.ConsumerConfig) Filter {
	all := append([]string{c.FilterSubject}, c.FilterSubjects...)
	slices.Sort(all)
	return slices.DeleteFunc(all, func(s string) bool { return s == "" })
}

// Passes says whether a message on subject gets through the filter.
func (f Filter) Passes(subject string) bool { return len(f) == 0 || MatchesAny(f, subject) }

// Overlaps says whether some subject passes both filters.
func (f Filter) Overlaps(other Filter) bool {
	return len(f) == 0 || len(other) == 0 || slices.ContainsFunc(f, func(a string) bool {
		return slices.ContainsFunc(other, func(b string) bool { return overlap(a, b) })
	})
}

// Patterns returns the filter's patterns, with the wildcard that an empty one stands for.
func (f Filter) Patterns() []string {
	if len(f) == 0 {
		return []string{">"}
	}
	return f
}

// Covers says whether f passes every subject that other passes.
func (f Filter) Covers(other Filter) bool {
	return !slices.ContainsFunc(other.Patterns(), func(narrow string) bool {
		return !slices.ContainsFunc(f.Patterns(), func(wide string) bool { return covers(wide, narrow) })
	})
}

// Within returns an empty filter if f passes all that the stream takes, and otherwise f. The stream may be nil.
func (f Filter) Within(s *jetstream.StreamConfig) Filter {
	if s != nil && storesItsSubjects(*s) && f.Covers(s.Subjects) {
		return nil
	}
	return f
}

// storesItsSubjects says whether a stream holds only the subjects that it lists.
func storesItsSubjects(s jetstream.StreamConfig) bool {
	return s.Mirror == nil && len(s.Sources) == 0 && s.SubjectTransform == nil
}

// covers says whether every subject that matches narrow also matches wide.
func covers(wide, narrow string) bool {
	ws, ns := strings.Split(wide, "."), strings.Split(narrow, ".")
	for i := range min(len(ws), len(ns)) {
		if ws[i] == ">" {
			return true
		}
		if ns[i] == ">" || ws[i] != ns[i] && ws[i] != "*" {
			return false
		}
	}
	return len(ws) == len(ns)
}

// CanMatch says whether a message published from now on could pass filter.
func CanMatch(s jetstream.StreamConfig, filter string) bool {
	return !storesItsSubjects(s) || slices.ContainsFunc(s.Subjects, func(subject string) bool { return overlap(subject, filter) })
}

// overlap says whether some subject matches both patterns.
func overlap(a, b string) bool {
	as, bs := strings.Split(a, "."), strings.Split(b, ".")
	for i := range min(len(as), len(bs)) {
		if as[i] == ">" || bs[i] == ">" {
			return true
		}
		if as[i] != bs[i] && as[i] != "*" && bs[i] != "*" {
			return false
		}
	}
	return len(as) == len(bs)
}

// MatchesAny says whether subject matches one of the patterns.
func MatchesAny(patterns []string, subject string) bool { return FirstMatch(patterns, subject) != "" }

// FirstMatch returns the first of the patterns that subject matches, or "".
func FirstMatch(patterns []string, subject string) string {
	for _, pattern := range patterns {
		if matches(pattern, subject) {
			return pattern
		}
	}
	return ""
}

// matches says whether subject, taken literally, is one of those that pattern stands for.
func matches(pattern, subject string) bool {
	for {
		want, patternRest, patternGoesOn := strings.Cut(pattern, ".")
		token, subjectRest, subjectGoesOn := strings.Cut(subject, ".")
		switch {
		case want == ">":
			return true
		case want != token && want != "*":
			return false
		case !patternGoesOn || !subjectGoesOn:
			return patternGoesOn == subjectGoesOn
		}
		pattern, subject = patternRest, subjectRest
	}
}
