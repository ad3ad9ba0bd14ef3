// Package platforms tests the example's units and manifests under a real systemd and a
// real Kubernetes.
//
// The tests install services and rewrite routes as root, so they skip everywhere but in
// the qemu guest that .ci/platforms boots. That script puts the test binary in /opt, with
// the programs, their images, cluster.sh and the files of the checkout that the tests read.
//
// The guest's processor is emulated and slow, so
// the load is light and the waits are long. Run them with ".ci/run platforms".
package platforms
