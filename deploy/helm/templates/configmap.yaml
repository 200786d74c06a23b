apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdma-cm.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
data:
  settings.yaml: {{ toYaml .Values.settings | quote }}
  policy.yaml: {{ include "rdma-cm.policy" . | quote }}
  pools.yaml: {{ include "rdma-cm.pools" . | quote }}
  claim-networks.yaml: {{ include "rdma-cm.claimNetworks" . | quote }}
