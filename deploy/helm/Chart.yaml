apiVersion: v2
name: rdma-cm-plugin
description: RDMA for pods, with a connection manager that knows its tenants
type: application
# The Makefile takes appVersion for the image's tag and the programs' version.
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.29.0-0"
keywords: [rdma, infiniband, roce, sr-iov, cni]
