package ledger

import (
	"cmp"
	"iter"
	"slices"
)

// heldEntries finds entries by stream sequence. It is a sorted slice, because
// messages nearly always come and go in that order, and a map of the thousands
// of acks that wait for the ack floor took a sixth of a fast consumer's time.
type heldEntries[T any] struct {
	slots []heldSlot[T]
	count int // of the slots that are not vacant
}

type heldSlot[T any] struct {
	sequence uint64
	entry    *Entry[T] // nil if the slot is vacant
}

// search returns the place of a sequence's slot, or where that would go.
func (h *heldEntries[T]) search(sequence uint64) (at int, found bool) {
	if n := len(h.slots); n == 0 || h.slots[n-1].sequence < sequence {
		return n, false
	}
	return slices.BinarySearchFunc(h.slots, sequence, func(s heldSlot[T], sequence uint64) int { return cmp.Compare(s.sequence, sequence) })
}

// get returns nil if no entry has the sequence.
func (h *heldEntries[T]) get(sequence uint64) *Entry[T] {
	if at, found := h.search(sequence); found {
		return h.slots[at].entry
	}
	return nil
}

// put replaces any entry of the same sequence, which is of an earlier stream with the same name.
func (h *heldEntries[T]) put(e *Entry[T]) {
	if len(h.slots) > 2*h.count {
		h.removeIf(func(*Entry[T]) bool { return false })
	}
	at, found := h.search(e.arrival.Sequence)
	if !found {
		h.slots = slices.Insert(h.slots, at, heldSlot[T]{sequence: e.arrival.Sequence})
	}
	h.vacate(at)
	h.slots[at].entry, e.held = e, true
	h.count++
}

// remove says whether e was held.
func (h *heldEntries[T]) remove(e *Entry[T]) bool {
	if !e.held {
		return false
	}
	at, _ := h.search(e.arrival.Sequence)
	h.vacate(at)
	return true
}

// removeIf also drops the vacant slots.
func (h *heldEntries[T]) removeIf(unwanted func(*Entry[T]) bool) {
	for at, s := range h.slots {
		if s.entry != nil && unwanted(s.entry) {
			h.vacate(at)
		}
	}
	h.slots = slices.DeleteFunc(h.slots, func(s heldSlot[T]) bool { return s.entry == nil })
}

func (h *heldEntries[T]) vacate(at int) {
	if s := &h.slots[at]; s.entry != nil {
		s.entry.held, s.entry = false, nil
		h.count--
	}
}

// all yields the entries in stream order.
func (h *heldEntries[T]) all() iter.Seq[*Entry[T]] {
	return func(yield func(*Entry[T]) bool) {
		for _, s := range h.slots {
			if s.entry != nil && !yield(s.entry) {
				return
			}
		}
	}
}
