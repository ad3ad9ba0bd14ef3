package natstest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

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
	testkit.Until(tb, "the cluster has formed", c.formed)
	return c
}

// formed says whether there is a leader that has both other servers online.
func (c Cluster) formed() bool {
	for _, s := range c {
		var status struct {
			Meta struct {
				Leader   string
				Replicas []struct{ Offline bool }
			} `json:"meta_cluster"`
		}
		if s.monitor("/jsz", &status) && status.Meta.Leader == s.name {
			followers := status.Meta.Replicas
			return len(followers) == 2 && !followers[0].Offline && !followers[1].Offline
		}
	}
	return false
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
	testkit.Until(s.tb, s.name+" has caught up", func() bool {
		var health struct{ Status string }
		return s.monitor("/healthz", &health) && health.Status == "ok"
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
