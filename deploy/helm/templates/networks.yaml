{{- range .Values.networks }}
{{- $ours := dict "cniVersion" "1.0.0" "name" .name "type" "rdma-cm-plugin" "agentSocket" (print $.Values.paths.run "/agent.sock") "stateDir" $.Values.paths.state }}
---
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: {{ .name }}
  namespace: {{ .namespace | default $.Release.Namespace }}
  labels: {{- include "rdma-cm.labels" $ | nindent 4 }}
  {{- with .resourceName }}
  annotations:
    k8s.v1.cni.cncf.io/resourceName: {{ . }}
  {{- end }}
spec:
  config: {{ mergeOverwrite $ours (.config | default dict) | toJson | quote }}
{{- end }}
