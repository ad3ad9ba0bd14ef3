#!/bin/bash
# Starts a Kubernetes of one node, with NATS and PostgreSQL beside it, unless that has been
# done. It rewrites routes, and its cluster checks no credentials worth the name.
set -euo pipefail
[ -e /etc/systemd/system/fxgrace-guest.service ] || { echo "this runs only in the guest of .ci/platforms"; exit 1; }
[ ! -e /run/cluster ] || exit 0
mkdir -p /run/cluster /etc/cni/net.d /root/.kube
cd /run/cluster
node=10.99.0.1

daemon() { systemd-run --quiet --unit="$1" -p Restart=always -p RestartSec=2 -p StandardOutput="append:/var/log/$1.log" -E GOGC=400 "${@:2}"; }

# The guest has no network device, and Kubernetes wants an address and a default route.
modprobe -a br_netfilter dummy overlay veth
ip link add node type dummy
ip address add $node/24 dev node
ip link set node up
ip route add default dev node
echo 1 >/proc/sys/net/ipv4/ip_forward

# One key serves the API server, the kubelet and the service accounts.
openssl ecparam -name prime256v1 -genkey -noout -out key
openssl req -x509 -key key -subj /CN=guest -addext subjectAltName=IP:$node -out certificate
echo 'guest,admin,1,system:masters' >tokens
cat >/root/.kube/config <<END
apiVersion: v1
kind: Config
current-context: guest
contexts: [{name: guest, context: {cluster: guest, user: admin}}]
clusters: [{name: guest, cluster: {server: "https://$node:6443", certificate-authority: $PWD/certificate}}]
users: [{name: admin, user: {token: guest}}]
END
client=--kubeconfig=/root/.kube/config

daemon etcd etcd --data-dir=$PWD/etcd --unsafe-no-fsync --log-level=error --heartbeat-interval=500 --election-timeout=2500
daemon apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$node --service-cluster-ip-range=10.96.0.0/24 \
  --tls-cert-file=$PWD/certificate --tls-private-key-file=$PWD/key --token-auth-file=$PWD/tokens --authorization-mode=AlwaysAllow \
  --service-account-issuer=https://guest --service-account-key-file=$PWD/key --service-account-signing-key-file=$PWD/key \
  --enable-priority-and-fairness=false --kubelet-preferred-address-types=InternalIP

cat >/etc/cni/net.d/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "isGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "fixture:1"
cni.bin_dir = "/usr/lib/cni"
END
systemctl start containerd
daemon nats /opt/nats-server --addr $node --jetstream --store_dir $PWD/nats
daemon postgres --uid=nobody /usr/lib/postgresql/15/bin/postgres -D /srv/postgres -p 5432 -k /tmp -h $node -c fsync=off -c jit=off -c max_connections=200

until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 5; done
daemon controllers kube-controller-manager $client --leader-elect=false --secure-port=0 --node-monitor-grace-period=10m \
  --controllers=deployment,replicaset,endpointslice,serviceaccount,disruption,garbagecollector,nodelifecycle
daemon scheduler kube-scheduler $client --leader-elect=false --secure-port=0
daemon proxy kube-proxy $client --proxy-mode=iptables --cluster-cidr=10.244.0.0/24 --conntrack-max-per-core=0
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
tlsCertFile: $PWD/certificate
tlsPrivateKeyFile: $PWD/key
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
resolvConf: ""
localStorageCapacityIsolation: false
END
daemon kubelet kubelet $client --config=$PWD/kubelet.yaml --node-ip=$node
kubectl wait --for=create --timeout=5m node/guest
kubectl wait --for=condition=Ready --timeout=5m node/guest
