# An unmodified rping server and client on the network of roce.yaml. Use any
# image with Debian's rdmacm-utils and ibverbs-providers. Start the server first;
# as the network's first pod it gets 192.0.2.2, which kubectl rdma pods shows.
apiVersion: v1
kind: Pod
metadata:
  name: rping-server
  annotations: {k8s.v1.cni.cncf.io/networks: rdma}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: rping
      image: rdma-tools:latest
      imagePullPolicy: IfNotPresent
      command: [rping, -s, -P, -V]
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources: {limits: {rdma-cm-plugin.io/roce: 1}}
---
apiVersion: v1
kind: Pod
metadata:
  name: rping-client
  annotations: {k8s.v1.cni.cncf.io/networks: rdma}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: rping
      image: rdma-tools:latest
      imagePullPolicy: IfNotPresent
      command: [rping, -c, -a, 192.0.2.2, -V, -v]
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources: {limits: {rdma-cm-plugin.io/roce: 1}}
