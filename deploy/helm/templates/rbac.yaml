{{- $dra := (.Values.dra).enabled -}}
{{- $byLabel := (.Values.networkPolicy).enabled -}}
{{- $blocks := include "rdma-cm.hasNodeBlocks" . -}}
{{- if or $dra $byLabel $blocks -}}
{{- $name := printf "%s-%s" (include "rdma-cm.name" .) .Release.Namespace -}}
# Only the controller's container is given the account's token.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
rules:
  {{- if or $dra $blocks }}
  # The node owns its slices, and its address blocks.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  {{- end }}
  {{- if $dra }}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [update]}
  # Later versions of Kubernetes ask for this too, and so allow only our own devices on our own node.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/driver], verbs: ["associated-node:update"], resourceNames: [rdma-cm-plugin.io]}
  {{- end }}
  {{- if $byLabel }}
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [k8s.cni.cncf.io], resources: [multi-networkpolicies, network-attachment-definitions], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- end }}
  {{- if and $dra $byLabel }}
  # A claim's status has its pod's addresses, and a class declares a network.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, deviceclasses], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rdma-cm.name" . }}, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- if $blocks }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "rdma-cm.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "rdma-cm.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "rdma-cm.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rdma-cm.name" . }}, namespace: {{ .Release.Namespace }}}
{{- end }}
