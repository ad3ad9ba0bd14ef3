package natstest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// Cluster is three servers.
type Cluster []*Server

// StartCluster returns once the cluster can place a stream with three replicas.
// Any config is added to each server's configuration file.
func StartCluster(tb testing.TB, config ...string) Cluster {
	tb.Helper()
	c := make(Cluster, 3)
	for i := range c {
		c[i] = newServer(tb, "node", strings.Join(config, "\n"))
		c[i].routes, c[i].peers = NewProxy(tb, ""), c
	}
	for _, s := range c {
		s.Restart()
	}
	awaitJoined(tb, "the cluster has formed", c.outsiders)
	return c
}

// awaitJoined waits until no server is missing. It restarts a process that stays
// so: on a busy machine 2.10.29 can still lose the race that startProcess describes.
func awaitJoined(tb testing.TB, what string, missing func() Cluster) {
	tb.Helper()
	const allowed = 15 * time.Second
	began := time.Now()
	testkit.Until(tb, what, func() bool {
		left := missing()
		if time.Since(began) > allowed {
			for _, s := range left {
				if s.Server == nil {
					tb.Log("restarting", s.name)
					s.Restart()
				}
			}
			began = time.Now()
		}
		return len(left) == 0
	})
}

// outsiders returns the servers that the leader does not have online, or all if there is no leader.
func (c Cluster) outsiders() Cluster {
	type peer struct {
		Name    string
		Offline bool
	}
	for _, leader := range c {
		var status struct {
			Meta struct {
				Leader   string
				Replicas []peer
			} `json:"meta_cluster"`
		}
		if leader.monitor("/jsz", &status) && status.Meta.Leader == leader.name {
			return slices.DeleteFunc(slices.Clone(c), func(s *Server) bool { return s == leader || slices.Contains(status.Meta.Replicas, peer{Name: s.name}) })
		}
	}
	return c
}

// URL lists every server, for NATS_URL.
func (c Cluster) URL() string {
	urls := make([]string, len(c))
	for i, s := range c {
		urls[i] = s.URL()
	}
	return strings.Join(urls, ",")
}

// AwaitCaughtUp waits until a cluster's server is current with its streams and consumers.
func (s *Server) AwaitCaughtUp() {
	s.tb.Helper()
	awaitJoined(s.tb, s.name+" has caught up", func() Cluster {
		var health struct{ Status string }
		if s.monitor("/healthz", &health) && health.Status == "ok" {
			return nil
		}
		return Cluster{s}
	})
}

func (s *Server) clusterConfig() string {
	var routes []string
	for _, peer := range s.peers {
		if peer != s {
			routes = append(routes, fmt.Sprintf("%q", peer.routes.URL()))
		}
	}
	return fmt.Sprintf(`http: "127.0.0.1:-1"
cluster { name: test, listen: "127.0.0.1:-1", advertise: %q, routes: [%s] }
`, s.routes.Addr(), strings.Join(routes, ", "))
}

// monitor reads a page of the server's monitoring port, and says whether it could.
func (s *Server) monitor(path string, into any) bool {
	_, _, addr := s.running.addrs()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: testkit.Patience}
	response, err := client.Get("http://" + addr + path)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return json.NewDecoder(response.Body).Decode(into) == nil
}
