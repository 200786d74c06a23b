image:
  # Where you pushed the image that `make image` or the Dockerfile builds.
  repository: rdma-cm-plugin
  # Empty is the chart's appVersion.
  tag: ""
  # Such as sha256:4d1f...; it wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These change the objects' names. The label app.kubernetes.io/name stays, since kubectl rdma goes by it.
nameOverride: ""
fullnameOverride: ""
# For every object, and for the agents' pods alone.
commonLabels: {}
podLabels: {}

# A network becomes a NetworkAttachmentDefinition, which needs Multus; or, if its pool is DRA's, a DeviceClass.
#  - name: storage
#    namespace: team-a                      # default: the release's
#    resourceName: rdma-cm-plugin.io/roce   # the pool that its VFs come from
#    config: {pkey: "0x8001", ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16}}
#    oneNode: true                          # allows host-local on several nodes, if only one has this network
#    sharedWith: [team-b]                   # with DRA: other namespaces that may claim it, or "*"
# To chain plugins, make config {plugins: [...]}. An entry without a type is ours.
networks: []

devicePlugin:
  # Switch this off, and nri on, where the SR-IOV device plugin hands out the VFs.
  enabled: true
  # Each pool has a name, and either software or any of pfs, vendors, drivers, linkType and requireRDMA.
  # pfs may name some of a port's VFs: ["ens1f0#0,2-7"]. requireRDMA leaves out VFs without an RDMA
  # device; auto does that unless one of the pool's networks has softRoCE or allowUDP.
  pools:
    - name: rdma-cm-plugin.io/roce
      linkType: ethernet
      requireRDMA: auto
    - name: rdma-cm-plugin.io/infiniband
      linkType: infiniband
      requireRDMA: true
    - name: rdma-cm-plugin.io/software
      software: 64

# Dynamic Resource Allocation, for Kubernetes 1.34 or later. It turns nri on.
dra:
  enabled: false
  # The names of the pools above that go to claims, and so leave the device plugin. Empty is all of them.
  pools: []

# Enforces MultiNetworkPolicy, and makes Events of denials and failures.
networkPolicy:
  enabled: false

# Gives each node a block of a subnet, for the ipam type node-blocks. It is on if one of the
# networks above has that type; set it for a network that you write yourself.
nodeBlocks:
  enabled: false

# The container that those three add, which alone has access to the Kubernetes API.
controller:
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}

# Injects the preload library and the verbs device through the container runtime.
nri:
  enabled: false

# Gives containers NCCL's, UCX's and NVSHMEM's settings for their devices, unless they set them. It turns nri on.
injectEnv: false

# Any flag of `rdma-cm-plugin agent`, such as {peer-timeout: 1m}. A change restarts the agents.
settings: {}

# Who may connect to whom. A change takes effect without a restart. The chart adds the addresses
# of each RoCE partition that has no VLAN to itself.
# `rdma-cm-plugin policy check FILE` validates one. With audit: true, its rules only show in flows.
policy:
  default: allow

# Paths on the nodes.
paths:
  cniBin: /opt/cni/bin
  kubelet: /var/lib/kubelet
  # The kubelet keeps this one here, whatever its root is.
  devicePlugins: /var/lib/kubelet/device-plugins
  # The runtime is asked whether it has CDI on. Of these sockets, the one whose runtime has pods counts.
  runtimeSockets: [/run/containerd/containerd.sock, /run/k3s/containerd/containerd.sock, /run/k0s/containerd.sock, /run/crio/crio.sock]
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
# The variables go to the agent and the controller, and the mounts to the agent.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
maxUnavailable: 1

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # A Secret of your own whose key "token" opens the pods' metrics. Without one the chart makes it.
  tokenSecret: ""
  labels: {}
