image:
  # Where you pushed the image that `make image` or the Dockerfile builds.
  repository: rdma-cm-plugin
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Networks become NetworkAttachmentDefinitions, which need Multus.
#  - name: storage
#    namespace: team-a                      # default: the release's
#    resourceName: rdma-cm-plugin.io/roce   # the pool that its VFs come from
#    config: {pkey: "0x8001", ipam: {type: host-local, subnet: 192.0.2.0/24}}
networks: []

devicePlugin:
  # Switch this off, and nri on, where the SR-IOV device plugin hands out the VFs.
  enabled: true
  # Each pool has a name, and either software or any of pfs, vendors, drivers and linkType.
  pools:
    - name: rdma-cm-plugin.io/roce
      linkType: ethernet
    - name: rdma-cm-plugin.io/infiniband
      linkType: infiniband
    - name: rdma-cm-plugin.io/software
      software: 64

# Injects the preload library through the container runtime.
nri:
  enabled: false

# Gives containers NCCL's and UCX's settings for their devices, unless they set them. It turns nri on.
injectEnv: false

# Any flag of `rdma-cm-plugin agent`, such as {peer-timeout: 1m}. A change restarts the agents.
settings: {}

# Who may connect to whom. A change takes effect without a restart.
# `rdma-cm-plugin policy check FILE` validates one.
policy:
  default: allow

# Paths on the nodes.
paths:
  cniBin: /opt/cni/bin
  kubelet: /var/lib/kubelet
  cdi: /var/run/cdi
  nri: /var/run/nri
  netns: /var/run/netns
  state: /var/lib/rdma-cm-plugin
  run: /run/rdma-cm-plugin

# Metrics and probes, on the node's network.
httpPort: 9742

# /dev/infiniband/umad* is behind the device cgroup, which only a privileged
# container passes. Nodes that use only software VFs can do without.
privileged: true

resources:
  requests: {cpu: 100m, memory: 64Mi}
  # A million endpoints take half a GiB.
  limits: {memory: 2Gi}
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
maxUnavailable: 1

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  labels: {}
