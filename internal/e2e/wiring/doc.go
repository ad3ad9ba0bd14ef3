// Package wiring tests, for all the modules together, that no wiring and no variable is ignored in silence.
package wiring
