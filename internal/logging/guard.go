package logging

import (
	"fmt"
	"os"
	"sync/atomic"

	"github.com/fxgrace/fxgrace/internal/redact"
	"github.com/fxgrace/fxgrace/internal/usercode"
)

// guard stops the panics of the app's logger. The modules log from timers and from
// goroutines of nats.go and grpc-go, where a panic would end the process with no drain.
type guard struct {
	first atomic.Pointer[usercode.Crash]
}

// run calls f. It reports the first panic on standard error, the only place that is
// left, and the later ones nowhere, since they may come with every request.
func (g *guard) run(f func()) {
	defer func() {
		if v := recover(); v != nil {
			if crash := usercode.Crashed(v); g.first.CompareAndSwap(nil, crash) {
				fmt.Fprintf(os.Stderr, "fxgrace: the app's logger lost a record: %v\n%s", redact.Error(crash), crash.Stack)
			}
		}
	}()
	f()
}
