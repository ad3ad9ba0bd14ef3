//go:build unix

package serve

import (
	"math"
	"syscall"
)

// DescriptorLimit is how many files the process may have open, or math.MaxInt.
func DescriptorLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil || limit.Cur >= math.MaxInt32 {
		return math.MaxInt
	}
	return int(limit.Cur)
}
