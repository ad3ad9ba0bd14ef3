package history

import "sync"

// maxCached bounds the records that are kept for messages that went on to another replica.
const maxCached = 1 << 15

// lookup is the record that one delivery of a message starts from, or the read that will bring it.
type lookup struct {
	delivery int
	done     chan struct{} // closed once the rest is set
	found    record
	ok       bool // false if the history could not be read
}

// cache holds lookups from the arrival of their message until it starts. It also
// holds what this process wrote for a message that it then returned to the server:
// if the very next delivery comes here too, nobody else can have written since.
// A lookup that it drops is only read again. The zero value is ready.
type cache struct {
	mu        sync.Mutex
	bySubject map[string]*lookup
}

func (c *cache) put(subject string, l *lookup) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bySubject == nil || len(c.bySubject) >= maxCached {
		c.bySubject = map[string]*lookup{}
	}
	c.bySubject[subject] = l
}

func (c *cache) get(subject string) *lookup {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.bySubject[subject]
}

func (c *cache) remove(subject string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.bySubject, subject)
}
