package fxqueue

// AssumeFastHandlers has each consumer pull as far ahead as it ever does, until
// its next handler returns. On a busy machine no real handler is sure to be that fast.
func (c *Client) AssumeFastHandlers() {
	for _, d := range c.consumers.durables {
		d.source.pace.took.Store(1)
	}
}
