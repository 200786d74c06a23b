# With networkPolicy.enabled: on the network rdma, only trainers may connect to storage, and only to rping's port.
apiVersion: k8s.cni.cncf.io/v1beta1
kind: MultiNetworkPolicy
metadata:
  name: storage
  annotations: {k8s.v1.cni.cncf.io/policy-for: rdma}
spec:
  podSelector: {matchLabels: {app: storage}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {matchLabels: {role: trainer}}
      ports:
        - {port: 7174}
