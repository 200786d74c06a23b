---
apiVersion: k8s.cni.cncf.io/v1beta1
kind: MultiNetworkPolicy
metadata:
  annotations:
    k8s.v1.cni.cncf.io/policy-for: team/rdma
    rdma-cm-plugin.io/audit: "true"
  name: rdma-store
  namespace: team
spec:
  ingress:
  - from:
    - podSelector:
        matchLabels:
          job: train
    ports:
    - port: 4420
      protocol: TCP
  podSelector:
    matchLabels:
      app: store
  policyTypes:
  - Ingress
  - Egress
---
apiVersion: k8s.cni.cncf.io/v1beta1
kind: MultiNetworkPolicy
metadata:
  annotations:
    k8s.v1.cni.cncf.io/policy-for: team/rdma
    rdma-cm-plugin.io/audit: "true"
  name: rdma-train
  namespace: team
spec:
  egress:
  - ports:
    - port: 4420
      protocol: TCP
    to:
    - podSelector:
        matchLabels:
          app: store
  - ports:
    - port: 4791
      protocol: UDP
    to:
    - podSelector:
        matchLabels:
          job: train
  - ports:
    - endPort: 65535
      port: 32768
      protocol: TCP
    to:
    - ipBlock:
        cidr: 198.51.100.5/32
  ingress:
  - from:
    - podSelector:
        matchLabels:
          job: train
    ports:
    - port: 4791
      protocol: UDP
  podSelector:
    matchLabels:
      job: train
  policyTypes:
  - Ingress
  - Egress
