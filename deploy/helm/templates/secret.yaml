{{- if not .Values.monitoring.tokenSecret }}
{{- $name := include "rdma-cm.tokenSecret" . }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace $name }}
# Every pod can reach its node's /metrics. This token opens the series that name pods.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
data:
  token: {{ ($earlier.data).token | default (randAlphaNum 40 | b64enc) }}
{{- end }}
