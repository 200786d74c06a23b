# Helm values: two InfiniBand partitions. The subnet manager must grant each
# VF's GUID its partition; ib-kubernetes can do that.
networks:
  - name: training
    namespace: default
    resourceName: rdma-cm-plugin.io/infiniband
    config:
      pkey: "0x8001"
      link_state: enable
      rdmaIsolation: true
      requireRDMA: true
      capabilities: {infinibandGUID: true}
      ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16}
  - name: storage
    namespace: default
    resourceName: rdma-cm-plugin.io/infiniband
    config:
      pkey: "0x8002"
      link_state: enable
      rdmaIsolation: true
      requireRDMA: true
      capabilities: {infinibandGUID: true}
      ipam: {type: node-blocks, subnet: 198.51.100.0/24, addressesPerNode: 16}
