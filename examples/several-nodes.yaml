# Helm values: one RoCE network across nodes, for a cluster that has whereabouts. That gives
# out single addresses, and so suits a small subnet. It needs Multus, and cannot serve claims.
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
