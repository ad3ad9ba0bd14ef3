// Package clients tests the stop against Node's, Java's and grpc-js's clients. It asserts
// only what no timing can change. Their races with a GOAWAY are counted by internal/bench/stops.
//
// A client that is not installed is skipped, unless CI is set. For grpc-js:
//
//	(cd internal/e2e/clients/npm && npm ci)
//	export NODE_PATH=$PWD/internal/e2e/clients/npm/node_modules
package clients
