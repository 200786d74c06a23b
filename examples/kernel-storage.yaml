# Helm values: a tenant's RoCE partition, whose pods also use a storage server without an agent.
# That server's kernel knows only the default partition, so it is listed. It may dial the pods too.
networks:
  - name: rdma
    namespace: default
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8001"
      vlan: 101
      spoofchk: "on"
      requireRDMA: true
      ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16, routes: [{dst: 198.51.100.0/24}]}
      policy:
        partitions:
          - {pkey: "0x8001", defaultPartitionPeers: [198.51.100.5]}
