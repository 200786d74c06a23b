{{- define "rdma-cm.name" -}}
{{- $name := .Values.nameOverride | default .Chart.Name }}
{{- $full := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- .Values.fullnameOverride | default $full | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "rdma-cm.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- /* The chart's own labels win, since selectors depend on them. */}}
{{- define "rdma-cm.labels" -}}
{{- $own := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service }}
{{- merge (include "rdma-cm.selector" . | fromYaml) $own (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "rdma-cm.image" -}}
{{- with .Values.image -}}
image: "{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}"
{{- end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "rdma-cm.placement" -}}
hostNetwork: true
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- end }}

{{- define "rdma-cm.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "rdma-cm.tokenSecret" -}}
{{- .Values.monitoring.tokenSecret | default (print (include "rdma-cm.name" .) "-metrics") }}
{{- end }}

{{- /* The controller's credentials, as a volume. */}}
{{- define "rdma-cm.apiToken" -}}
- name: token
  projected:
    sources:
      - serviceAccountToken: {path: token}
      - configMap: {name: kube-root-ca.crt}
{{- end }}
