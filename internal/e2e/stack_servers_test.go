//go:build unix

package e2e

import (
	"fmt"
	"net"
	"os/exec"
	"strings"
	"testing"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

func startRedis(t *testing.T, bin string) *testkit.Daemon {
	addr := testkit.FreeAddr(t)
	host, port, _ := net.SplitHostPort(addr)
	return testkit.StartDaemon(t, addr, "Ready to accept connections", func() *exec.Cmd {
		return exec.Command(bin, "--bind", host, "--port", port, "--save", "", "--dir", t.TempDir())
	})
}

// startHAProxy returns its address, and a wait for its opinion of a replica.
func startHAProxy(t *testing.T, bin string, replicas []*replica) (string, func(replica int, state string)) {
	front, stats := testkit.FreeAddr(t), testkit.FreeAddr(t)
	config := fmt.Sprintf(`
global
  maxconn 400
defaults
  mode http
  retries 0
  timeout connect 30s
  timeout client 60s
  timeout server 60s
  timeout check 30s
listen stats
  bind %s
  stats uri /
listen orders
  bind %s
  balance roundrobin
  option httpchk GET /health/ready
  default-server check inter 100ms fall 2 rise 1
`, stats, front)
	for i, r := range replicas {
		_, port, _ := net.SplitHostPort(r.admin)
		config += fmt.Sprintf("  server replica%d %s port %s\n", i, r.api, port)
	}
	testkit.StartCmd(t, exec.Command(bin, "-db", "-f", writeFile(t, t.TempDir(), "haproxy.cfg", config)))

	await := func(replica int, state string) {
		t.Helper()
		testkit.Until(t, fmt.Sprint("HAProxy has replica ", replica, " ", state), func() bool {
			for row := range strings.Lines(get(stats + "/;csv")) {
				if strings.HasPrefix(row, fmt.Sprintf("orders,replica%d,", replica)) {
					return strings.Split(row, ",")[17] == state
				}
			}
			return false
		})
	}
	await(0, "UP")
	await(1, "UP")
	return front, await
}

// startNginx runs the manual's configuration in front of two replicas, and returns its address.
func startNginx(t *testing.T, bin string, replicas []*replica) string {
	front, dir := testkit.FreeAddr(t), t.TempDir()
	site := strings.NewReplacer("10.0.0.1:8080", replicas[0].api, "10.0.0.2:8080", replicas[1].api, "listen 80;", "listen "+front+";").
		Replace(codeBlocks(t, "platforms.md", "nginx"))
	if strings.Count(site, "127.0.0.1:") != 3 {
		t.Fatalf("the test does not know the addresses in the manual:\n%s", site)
	}
	// With no master process, killing nginx leaves no worker behind.
	config := `daemon off; master_process off; pid nginx.pid; error_log stderr warn; events {}
http {
	access_log off;
	client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
` + site + "}"
	testkit.StartCmd(t, exec.Command(bin, "-e", "stderr", "-p", dir, "-c", writeFile(t, dir, "nginx.conf", config)))
	testkit.Until(t, "nginx serves", func() bool { return strings.HasPrefix(get(front+"/health/ready"), "200") })
	return front
}
