# Helm values: a RoCE network on SR-IOV VFs.
networks:
  - name: rdma
    namespace: default
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8001"
      # On RoCE the VLAN says who is in the partition, and keeps TCP from other tenants too.
      # Give each its own, and let the switch ports carry it.
      vlan: 101
      spoofchk: "on"
      trafficClass: 104
      # A NIC without RDMA gets a Soft-RoCE device; an HCA keeps its own.
      softRoCE: true
      # No pod starts without an RDMA device.
      requireRDMA: true
      # Each node gets addresses of its own: this subnet has room for 16 nodes.
      ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16}
