{{- range .Values.networks }}
---
{{- if include "rdma-cm.isDRAPool" (list $ .resourceName) }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ include "rdma-cm.className" (list $ .) }}
  labels: {{- include "rdma-cm.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "rdma-cm-plugin.io" && device.attributes["rdma-cm-plugin.io"].pool == {{ quote .resourceName }}
  config:
    - opaque:
        driver: rdma-cm-plugin.io
        parameters: {network: {{ include "rdma-cm.networkName" (list $ .) | quote }}}
{{- else }}
{{- if .sharedWith }}{{ fail (printf "network %s: sharedWith is for DRA; Multus has its own namespace isolation" .name) }}{{ end }}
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
  config: {{ include "rdma-cm.cniConfig" (list $ .) | quote }}
{{- end }}
{{- end }}
