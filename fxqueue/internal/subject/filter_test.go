package subject

import (
	"slices"
	"testing"
)

// spell returns every subject of up to n of the tokens. A ">" comes only last.
func spell(n int, tokens ...string) (all []string) {
	if n == 0 {
		return nil
	}
	for _, token := range tokens {
		all = append(all, token)
		if token != ">" {
			for _, rest := range spell(n-1, tokens...) {
				all = append(all, token+"."+rest)
			}
		}
	}
	return all
}

func TestCoversAndOverlapsAgreeWithTheSubjectsThatPass(t *testing.T) {
	filters := []Filter{nil}
	for _, pattern := range spell(3, "a", "b", "*", ">") {
		filters = append(filters, Filter{pattern})
	}
	subjects := spell(4, "a", "b", "c")
	for _, f := range filters {
		for _, other := range filters {
			covers := !slices.ContainsFunc(subjects, func(s string) bool { return other.Passes(s) && !f.Passes(s) })
			overlaps := slices.ContainsFunc(subjects, func(s string) bool { return other.Passes(s) && f.Passes(s) })
			if f.Covers(other) != covers || f.Overlaps(other) != overlaps {
				t.Errorf("%q and %q: want Covers %v and Overlaps %v", f, other, covers, overlaps)
			}
		}
	}
}
