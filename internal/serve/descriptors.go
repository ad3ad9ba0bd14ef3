package serve

import "math"

// reservedDescriptors is how much of the process's limit the main port leaves
// to pools, files and the admin port.
func reservedDescriptors(limit int) int { return min(max(limit/4, 64), limit/2, 4096) }

// MainPortCap is the default cap on the main port's connections. It is negative
// if the system has no limit on descriptors.
func MainPortCap() int {
	limit := DescriptorLimit()
	if limit == math.MaxInt {
		return -1
	}
	return limit - reservedDescriptors(limit)
}

// AdminPortCap is the cap on the admin port's connections: a quarter of what the main port leaves.
func AdminPortCap() int { return max(reservedDescriptors(DescriptorLimit())/4, 1) }
