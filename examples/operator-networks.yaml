# The operator's networks, with the plugin chained after sriov and ib-sriov. Only metaPlugins is new.
apiVersion: sriovnetwork.openshift.io/v1
kind: SriovNetwork
metadata: {name: roce, namespace: sriov-network-operator}
spec:
  networkNamespace: default
  resourceName: roce
  vlan: 101
  ipam: '{"type": "whereabouts", "range": "192.0.2.0/24"}'
  metaPlugins: '{"type": "rdma-cm-plugin", "requireRDMA": true}'
---
apiVersion: sriovnetwork.openshift.io/v1
kind: SriovIBNetwork
metadata: {name: infiniband, namespace: sriov-network-operator}
spec:
  networkNamespace: default
  resourceName: infiniband
  linkState: enable
  capabilities: '{"infinibandGUID": true}'
  ipam: '{"type": "whereabouts", "range": "198.51.100.0/24"}'
  metaPlugins: '{"type": "rdma-cm-plugin", "requireRDMA": true}'
