# A pod with two VFs under one PCIe root, on the network of roce.yaml with dra.enabled.
# To pair them with a GPU, add a request for it: the constraint is on all of the claim's devices.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: two-rails}
spec:
  spec:
    devices:
      requests:
        - name: rails
          exactly: {deviceClassName: rdma.default.rdma-cm-plugin.io, count: 2}
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: storage
  labels: {app: storage}
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: rdma, resourceClaimTemplateName: two-rails}
  containers:
    - name: rping
      image: rdma-tools:latest
      imagePullPolicy: IfNotPresent
      command: [rping, -s, -P, -V]
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources: {claims: [{name: rdma}]}
