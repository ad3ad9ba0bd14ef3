// Package outbox tests fxqueue/outbox with the drivers and servers that the root module leaves out.
package outbox
