# Helm values: two rails, each a pool of one port's VFs with a subnet of its own. A pod has
#   annotations: {k8s.v1.cni.cncf.io/networks: "rail-0,rail-1"}
#   limits:      {rdma-cm-plugin.io/rail-0: 1, rdma-cm-plugin.io/rail-1: 1}
devicePlugin:
  pools:
    # VF 0 of each port is left to the host.
    - {name: rdma-cm-plugin.io/rail-0, pfs: ["ens1f0#1-7"], requireRDMA: true}
    - {name: rdma-cm-plugin.io/rail-1, pfs: ["ens2f0#1-7"], requireRDMA: true}
networks:
  - name: rail-0
    namespace: default
    resourceName: rdma-cm-plugin.io/rail-0
    config: {vlan: 101, spoofchk: "on", mtu: 9000, trafficClass: 104, ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16}}
  - name: rail-1
    namespace: default
    resourceName: rdma-cm-plugin.io/rail-1
    # A list chains other plugins after ours.
    config:
      plugins:
        - {vlan: 101, spoofchk: "on", mtu: 9000, trafficClass: 104, ipam: {type: node-blocks, subnet: 198.51.100.0/24, addressesPerNode: 16}}
        - {type: tuning, sysctl: {net.ipv4.conf.IFNAME.rp_filter: "2"}}
