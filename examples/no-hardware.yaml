# Helm values: software VFs on a bridge, for a cluster without RDMA hardware.
# Pods can set connections up; add "softRoCE: true" to move data too. To span
# nodes, join the bridges.
networks:
  - name: software
    namespace: default
    resourceName: rdma-cm-plugin.io/software
    config:
      bridge: rdma0
      createBridge: true
      ipam: {type: node-blocks, subnet: 203.0.113.0/24, addressesPerNode: 16}
