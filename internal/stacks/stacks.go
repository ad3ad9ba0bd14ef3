// Package stacks shows in a log record where goroutines are blocked, so that work
// that a stop abandons can be traced to a line. It reads the runtime's dump of all
// goroutines, which pauses the process, so it is for rare events and not for sampling.
package stacks

import (
	"cmp"
	"maps"
	"runtime"
	"slices"
	"strings"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// These keep a record below 48 KiB, however many goroutines are stuck.
const (
	maxGroups     = 8
	maxStackBytes = 6 << 10
)

// maxDumpBytes holds the stacks of some 30,000 handlers. Any further ones are not counted.
const maxDumpBytes = 64 << 20

// ID is a goroutine's number, as the runtime prints it.
type ID string

// Current returns the ID of the calling goroutine.
func Current() ID {
	var buf [64]byte
	return idIn(string(buf[:runtime.Stack(buf[:], false)]))
}

func idIn(stack string) ID {
	id, _, _ := strings.Cut(strings.TrimPrefix(stack, "goroutine "), " ")
	return ID(id)
}

// Of returns a field with the stacks of these goroutines, and of those that they
// started, for which they may be waiting.
func Of(ids ...ID) zap.Field {
	wanted := map[ID]bool{}
	for _, id := range ids {
		wanted[id] = true
	}
	return matching(func(stack string) bool {
		_, parent, _ := strings.Cut(stack, " in goroutine ")
		parent, _, _ = strings.Cut(parent, "\n")
		return wanted[idIn(stack)] || parent != "" && wanted[ID(parent)]
	})
}

// Under returns a field with the stacks of all goroutines that are inside a
// function, given as a stack shows it: "fxhttp.(*route).ServeHTTP".
// It pauses the program while it reads them, so it is for rare events.
func Under(function string) zap.Field {
	return matching(func(stack string) bool { return strings.Contains(stack, function+"(") })
}

// frames drops what differs between goroutines that are at the same line: the
// heading, arguments, code offsets and the parent's number. A regular expression
// would take a second over 10,000 handlers, which a stop does not have.
func frames(stack string) string {
	_, stack, _ = strings.Cut(strings.TrimSpace(stack), "\n")
	var kept strings.Builder
	kept.Grow(len(stack))
	for line := range strings.SplitSeq(stack, "\n") {
		particulars := "("
		if strings.HasPrefix(line, "\t") {
			particulars = " +0x"
		} else if strings.HasPrefix(line, "created by ") {
			particulars = " in goroutine "
		}
		if at := strings.LastIndex(line, particulars); at >= 0 {
			line = line[:at]
		}
		kept.WriteString(line)
		kept.WriteByte('\n')
	}
	return strings.TrimSuffix(kept.String(), "\n")
}

// matching groups equal stacks, the commonest first.
func matching(keep func(stack string) bool) zap.Field {
	counts := map[string]int{}
	for stack := range strings.SplitSeq(dump(), "\n\n") {
		if keep(stack) {
			counts[frames(stack)]++
		}
	}
	if len(counts) == 0 {
		return zap.Skip()
	}
	sorted := slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], strings.Compare(a, b)) })
	var groups []group
	for i, stack := range sorted {
		switch {
		case i < maxGroups:
			groups = append(groups, group{counts[stack], strings.ToValidUTF8(stack[:min(len(stack), maxStackBytes)], "")})
		case i == maxGroups:
			groups = append(groups, group{counts[stack], "(other stacks)"})
		default:
			groups[maxGroups].goroutines += counts[stack]
		}
	}
	return zap.Objects("stacks", groups)
}

// dump guesses the size generously, since each try pauses the program.
func dump() string {
	for size := min((runtime.NumGoroutine()+16)*8<<10, maxDumpBytes); ; size = min(2*size, maxDumpBytes) {
		buf := make([]byte, size)
		if n := runtime.Stack(buf, true); n < size || size == maxDumpBytes {
			return string(buf[:n])
		}
	}
}

type group struct {
	goroutines int
	stack      string
}

func (g group) MarshalLogObject(enc zapcore.ObjectEncoder) error {
	enc.AddInt("goroutines", g.goroutines)
	enc.AddString("stack", g.stack)
	return nil
}
