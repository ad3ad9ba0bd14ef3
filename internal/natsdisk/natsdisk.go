// Package natsdisk finds a moment at which a test can stop a nats-server and keep its data.
// It only reads the server's folder. It is apart from natstest so that users' tests, which
// reach it through queuetest, link none of our own test helpers.
package natsdisk

import (
	"os"
	"path/filepath"
	"slices"
	"time"
)

// AwaitGapInWrites returns just after the server has written a consumer's state, or once it
// has plainly none to write. Up to 2.11 a shutdown does not wait for such a write, which begins by
// emptying the file, so the next run could find a consumer that has delivered nothing.
// No write follows another within 100 ms, and the shutdown itself stores what changes meanwhile.
func AwaitGapInWrites(storeDir string) {
	paths, _ := filepath.Glob(filepath.Join(storeDir, "jetstream/*/streams/*/obs/*/o.dat"))
	written := func(path string) (at time.Time) {
		if info, err := os.Stat(path); err == nil && info.Size() > 0 {
			at = info.ModTime()
		}
		return at
	}
	before := map[string]time.Time{}
	for _, path := range paths {
		before[path] = written(path)
	}
	for idle := time.Now().Add(500 * time.Millisecond); len(paths) > 0 && time.Now().Before(idle); time.Sleep(time.Millisecond) {
		if slices.ContainsFunc(paths, func(path string) bool { return written(path).After(before[path]) }) {
			return
		}
	}
}
