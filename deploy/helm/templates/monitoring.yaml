{{- define "rdma-cm.monitoring" -}}
name: {{ include "rdma-cm.name" . }}
namespace: {{ .Release.Namespace }}
labels: {{- include "rdma-cm.labels" . | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rdma-cm.monitoring" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "rdma-cm.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # The namespace and pod labels are those of the pods served, not the agent's.
    - {port: http, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rdma-cm.monitoring" . | nindent 2 }}
spec:
  groups:
    - name: rdma-cm-plugin
      rules:
        - alert: RDMAJournalFailing
          expr: rdma_cm_journal_failing == 1
          for: 1m
          labels: {severity: critical}
          annotations: {summary: The agent cannot write its journal. Free disk space before it restarts.}
        - alert: RDMAPolicyNotLoaded
          expr: rdma_cm_policy_failing == 1
          for: 5m
          labels: {severity: warning}
          annotations: {summary: The policy does not parse, and the old one is in force. Run doctor.}
        - alert: RDMALinkDown
          expr: rdma_cm_scopes_down > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: A pod's RDMA interface is down or gone. Run doctor.}
        - alert: RDMAAgentsOnly
          expr: rdma_cm_node_agents_only == 1 or rdma_cm_scopes_agents_only > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: Pods cannot reach peers that have no agent. Run doctor.}
        - alert: RDMADeviceMissing
          expr: rdma_cm_scopes_without_rdma > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: A pod has a VF without an RDMA device. Run doctor.}
        - alert: RDMAEndpointsNearLimit
          expr: rdma_cm_node_endpoints / rdma_cm_node_endpoints_limit > 0.9
          for: 5m
          labels: {severity: warning}
          annotations: {summary: The node is near max-endpoints.}
        - alert: RDMAManyRetries
          expr: rate(rdma_cm_retries_total[5m]) > 10
          for: 10m
          labels: {severity: warning}
          annotations: {summary: A pod's CM messages are being lost. Run why.}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "rdma-cm.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  rdma-cm-plugin.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
