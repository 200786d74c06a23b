# For docs/adopt.md, on the network of roce.yaml: a job of two ranks, a storage server and a stranger.
# Use any image with Open MPI, UCX and rping in which the ranks' pods can log in to each other by ssh.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: train}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: train}}
  template:
    metadata:
      labels: {app: train}
      annotations: {k8s.v1.cni.cncf.io/networks: rdma}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: train}}}
      containers:
        - name: rank
          image: rdma-tools:latest
          imagePullPolicy: IfNotPresent
          command: [/usr/sbin/sshd, -D]
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          resources: {limits: {rdma-cm-plugin.io/roce: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: storage}
spec:
  selector: {matchLabels: {app: storage}}
  template:
    metadata:
      labels: {app: storage}
      annotations: {k8s.v1.cni.cncf.io/networks: rdma}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: server
          image: rdma-tools:latest
          imagePullPolicy: IfNotPresent
          command: [rping, -s, -P]
          securityContext: {capabilities: {add: [IPC_LOCK]}}
          resources: {limits: {rdma-cm-plugin.io/roce: 1}}
---
apiVersion: v1
kind: Pod
metadata:
  name: stranger
  labels: {app: stranger}
  annotations: {k8s.v1.cni.cncf.io/networks: rdma}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: shell
      image: rdma-tools:latest
      imagePullPolicy: IfNotPresent
      command: [/usr/sbin/sshd, -D]
      securityContext: {capabilities: {add: [IPC_LOCK]}}
      resources: {limits: {rdma-cm-plugin.io/roce: 1}}
