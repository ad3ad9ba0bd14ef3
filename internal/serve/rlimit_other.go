//go:build !unix

package serve

import "math"

// DescriptorLimit is math.MaxInt here, since the system has no such limit.
func DescriptorLimit() int { return math.MaxInt }
