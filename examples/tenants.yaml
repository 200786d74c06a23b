# Helm values: two tenants on one pool, each with its own namespace, partition, VLAN and
# addresses. Make the namespaces first. Run Multus with namespaceIsolation, and let no
# tenant write NetworkAttachmentDefinitions.
networks:
  - name: rdma
    namespace: team-a
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8001"
      vlan: 101
      spoofchk: "on"
      requireRDMA: true
      ipam: {type: node-blocks, subnet: 192.0.2.0/24, addressesPerNode: 16}
      # Without namespaceIsolation, Multus lets any pod name this network.
      policy: {default: deny, rules: [{action: allow, namespaces: [team-a]}]}
  - name: rdma
    namespace: team-b
    resourceName: rdma-cm-plugin.io/roce
    config:
      pkey: "0x8002"
      vlan: 102
      spoofchk: "on"
      requireRDMA: true
      ipam: {type: node-blocks, subnet: 198.51.100.0/24, addressesPerNode: 16}
      # Without namespaceIsolation, Multus lets any pod name this network.
      policy: {default: deny, rules: [{action: allow, namespaces: [team-b]}]}
policy:
  default: allow
  # The VLANs keep the tenants apart. The addresses do so too, if a router should ever join them.
  # They make every pod a restricted one, which on mlx5 gets no DEVX without allowDEVX.
  partitions:
    - {pkey: "0x8001", addresses: [192.0.2.0/24]}
    - {pkey: "0x8002", addresses: [198.51.100.0/24]}
