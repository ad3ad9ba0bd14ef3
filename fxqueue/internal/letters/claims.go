package letters

import "sync"

// claims gives each letter to one call at a time. The zero value is ready.
type claims struct {
	mu    sync.Mutex
	taken map[uint64]chan struct{} // by the letter's key
}

// take claims a letter, until release is called. If another call has it, release is nil
// and released is closed when that call lets go.
func (c *claims) take(key uint64) (release func(), released <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if theirs, ok := c.taken[key]; ok {
		return nil, theirs
	}
	if c.taken == nil {
		c.taken = map[uint64]chan struct{}{}
	}
	c.taken[key] = make(chan struct{})
	return func() { c.release(key) }, nil
}

func (c *claims) release(key uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.taken[key])
	delete(c.taken, key)
}
