package ledger

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestHeldEntriesActLikeAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var held heldEntries[int]
	var made []*Entry[int]
	want := map[uint64]*Entry[int]{}
	for step := range uint64(3000) {
		sequence := step/4 + random.Uint64N(20)
		switch choice := random.IntN(50); {
		case choice < 20 || len(made) == 0:
			e := &Entry[int]{arrival: Arrival{Sequence: sequence}}
			made, want[sequence] = append(made, e), e
			if held.put(e); len(held.slots) > 2*len(want)+1 {
				t.Fatalf("step %d: %d slots for %d entries", step, len(held.slots), len(want))
			}
		case choice < 49:
			e := made[max(len(made)-1-random.IntN(10), 0)]
			if was := want[e.arrival.Sequence] == e; held.remove(e) != was {
				t.Fatalf("step %d: remove says %v", step, !was)
			} else if was {
				delete(want, e.arrival.Sequence)
			}
		default:
			held.removeIf(func(e *Entry[int]) bool { return e.arrival.Sequence < sequence })
			maps.DeleteFunc(want, func(s uint64, _ *Entry[int]) bool { return s < sequence })
		}
		var inOrder []*Entry[int]
		for _, s := range slices.Sorted(maps.Keys(want)) {
			inOrder = append(inOrder, want[s])
		}
		if held.get(sequence) != want[sequence] || held.count != len(want) || !slices.Equal(slices.Collect(held.all()), inOrder) {
			t.Fatalf("step %d: %d entries, want %v", step, held.count, want)
		}
	}
}
