package platforms

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/fxgrace/fxgrace/internal/load"
)

// node is the address that cluster.sh gives the guest. The API server, NATS and PostgreSQL listen there.
const (
	node        = "10.99.0.1"
	databaseURL = "postgres://orders@" + node + "/postgres?sslmode=disable"
)

// deployment is the shipped manifests, applied under a name.
type deployment struct {
	name string
	// addr is a node port on loopback, which kube-proxy routes as it does the Service's own address.
	addr string
	api  *http.Client
}

// deploy applies the manifests with the name orders replaced, and removes them when the
// test ends. Any other name runs the fixture of that name.
func deploy(t *testing.T, name string) deployment {
	image := "fixture:1"
	if name == "orders" {
		image = "orders:1"
	}
	sh(t, fmt.Sprintf(`
		mkdir -p /run/%[1]s
		for f in example/deploy/*.yaml; do
			sed -e 's/image: orders:1/image: IMAGE/; s/\borders\b/%[1]s/g; s/IMAGE/%[2]s/' \
				-e 's/^\( *\)env:$/&\n\1  - {name: FIXTURE, value: %[1]s}\n\1  - {name: HTTP_UNENCRYPTED_HTTP2, value: "true"}/' \
				-e '/^kind: Service$/,$ s/^spec:$/&\n  type: NodePort/' $f >/run/%[1]s/${f##*/}
		done
		kubectl create secret generic %[1]s --from-literal NATS_URL=nats://%[3]s --from-literal 'DATABASE_URL=%[4]s' --dry-run=client -o yaml >/run/%[1]s/secret.yaml
		kubectl apply -f /run/%[1]s/secret.yaml -f /run/%[1]s`, name, image, node, databaseURL))

	certificate, err := os.ReadFile("/run/cluster/certificate")
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificate)
	d := deployment{name: name, api: &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sh(t, "kubectl get pods"), "\n", d.troubles(t))
		}
		sh(t, "kubectl delete -f /run/"+name)
		until(t, "the pods have gone", func() bool { return len(d.pods(t)) == 0 })
	})
	service := get[struct {
		Spec struct{ Ports []struct{ NodePort int } }
	}](t, d, "services/"+name)
	d.addr = fmt.Sprint("127.0.0.1:", service.Spec.Ports[0].NodePort)
	d.awaitRollout(t)
	until(t, "the Service is routed", func() bool {
		_, err := load.Once(t.Context(), load.Config{Addr: d.addr, Path: "/health/live"})
		failure, failed := errors.AsType[*load.Failure](err)
		return err == nil || failed && failure.Kind.Answered()
	})
	return d
}

// get asks the API server itself, because each run of kubectl takes the guest seconds.
func get[T any](t *testing.T, d deployment, path string) (object T) {
	t.Helper()
	req, err := http.NewRequest(http.MethodGet, "https://"+node+":6443/api/v1/namespaces/default/"+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	req.Header.Set("Authorization", "Bearer guest")
	resp, err := d.api.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if err := json.NewDecoder(resp.Body).Decode(&object); err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s (error: %v)", path, resp.Status, err)
	}
	return object
}

type pod struct {
	Status struct {
		ContainerStatuses []struct {
			State, LastState struct{ Terminated struct{ Message string } }
		}
	}
}

func (d deployment) pods(t *testing.T) []pod {
	return get[struct{ Items []pod }](t, d, "pods?labelSelector=app.kubernetes.io/name="+d.name).Items
}

// awaitRollout returns when the new pods are ready and the old ones have gone.
func (d deployment) awaitRollout(t *testing.T) {
	sh(t, "kubectl rollout status --timeout=5m deployment/"+d.name)
	until(t, "the old pods have gone", func() bool { return len(d.pods(t)) == 2 })
	// The kubelet deletes a log with its pod.
	sh(t, fmt.Sprintf(`cd /var/log/pods; for p in default_%s-*; do ln -f $p/*/$(ls $p/* | tail -n 1) /var/log/$p.kept || true; done`, d.name))
}

func (d deployment) rollOut(t *testing.T) {
	sh(t, "kubectl rollout restart deployment/"+d.name)
	d.awaitRollout(t)
}

// troubles returns the records above the level info of all the pods that there have been.
func (d deployment) troubles(t *testing.T) string {
	return sh(t, `cat /var/log/default_`+d.name+`-*.kept | grep -v '"level":"info"' | sort | cut -c-600`)
}

// awaitTerminationMessage waits for one that holds the word, and checks that it begins with the cause.
func (d deployment) awaitTerminationMessage(t *testing.T, word, cause string) {
	t.Helper()
	var message string
	until(t, "a pod has a termination message about "+word, func() bool {
		for _, p := range d.pods(t) {
			for _, c := range p.Status.ContainerStatuses {
				if message = cmp.Or(c.State.Terminated.Message, c.LastState.Terminated.Message); strings.Contains(message, word) {
					return true
				}
			}
		}
		return false
	})
	if t.Logf("the termination message: %s", message); !strings.HasPrefix(message, cause) {
		t.Errorf("it does not begin with %s", cause)
	}
}
