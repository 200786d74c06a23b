# Helm values: one RoCE network across nodes. whereabouts keeps its leases in the
# Kubernetes API, so no two nodes give out the same address. Install it first.
# It needs Multus: see docs/dra.md before you use it with claims.
networks:
  - name: rdma
    namespace: default
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8001"
      vlan: 101
      spoofchk: "on"
      requireRDMA: true
      ipam: {type: whereabouts, range: 192.0.2.0/24}
