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
    - port: http
      honorLabels: true
      authorization:
        credentials: {name: {{ include "rdma-cm.tokenSecret" . }}, key: token}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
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
        # The first half knows the PodMonitor's job. The second finds an agent under any other scrape config.
        - alert: RDMAAgentDown
          expr: >-
            up{job="{{ .Release.Namespace }}/{{ include "rdma-cm.name" . }}"} == 0
            or (up == 0 and on (job, instance) last_over_time(rdma_cm_pods[1d]))
          for: 3m
          labels: {severity: critical}
          annotations: {summary: "An agent does not answer. Its node's pods can make no new connections."}
        - alert: RDMAConnectsFailing
          expr: >-
            sum by (node, namespace, pod) (rate(rdma_cm_failures_total{reason=~"resolution|no_answer|no_listener|wrong_partition|mtu|backlog|quota|rejected|kernel_cm"}[5m])) > 0.01
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "A pod's connections keep failing. Run kubectl rdma why."}
        - alert: RDMADenials
          expr: sum by (node, namespace, pod) (increase(rdma_cm_failures_total{reason="denied"}[10m])) > 0
          labels: {severity: warning}
          annotations: {summary: "The policy has denied a connection. kubectl rdma why names the rule."}
        - alert: RDMATransportErrors
          expr: >-
            sum without (type) (rate(rdma_cm_transport_errors_total{type!~"rnr_.*"}[5m])) > 1
            or sum without (type) (rate(rdma_cm_shared_device_transport_errors_total{type!~"rnr_.*"}[5m])) > 1
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "An RDMA device keeps losing packets. Run kubectl rdma top --sort errors."}
        - alert: RDMARetriesExceeded
          expr: >-
            increase(rdma_cm_transport_errors_total{type="retries_exceeded"}[10m]) > 0
            or increase(rdma_cm_shared_device_transport_errors_total{type="retries_exceeded"}[10m]) > 0
          labels: {severity: warning}
          annotations: {summary: "A QP has run out of retries and failed. Run kubectl rdma why."}
        - alert: RDMAAuditLogIncomplete
          expr: increase(rdma_cm_audit_lost_total[10m]) > 0
          labels: {severity: warning}
          annotations: {summary: "The audit log has lost lines. Run doctor."}
        - alert: RDMAJournalFailing
          expr: rdma_cm_journal_failing == 1
          for: 1m
          labels: {severity: critical}
          annotations: {summary: "The agent cannot write its journal. Free disk space before it restarts."}
        - alert: RDMAPodsNotServed
          expr: rdma_cm_scopes_unserved > 0 or rdma_cm_pods_late > 0
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "The agent cannot serve one of its node's pods. Run doctor."}
        - alert: RDMAPolicyNotLoaded
          expr: rdma_cm_policy_failing == 1
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "The policy does not parse, and the old one is in force. Run doctor."}
        - alert: RDMAGateFailing
          expr: rdma_cm_gate_failing == 1
          for: 1m
          labels: {severity: critical}
          annotations: {summary: "The gate does not hold a pod to its policy. Run doctor."}
        - alert: RDMAQPNotStopped
          expr: sum by (node, namespace, pod) (increase(rdma_cm_failures_total{reason="not_stopped"}[10m])) > 0
          labels: {severity: critical}
          annotations: {summary: "A QP that was to be stopped may still run. Run kubectl rdma why, or delete the pod."}
        - alert: RDMALinkDown
          expr: rdma_cm_scopes_down > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "A pod's RDMA interface is down or gone. Run doctor."}
        - alert: RDMAAgentsOnly
          expr: rdma_cm_node_agents_only == 1 or rdma_cm_scopes_agents_only > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "Pods cannot reach peers that have no agent. Run doctor."}
        - alert: RDMADeviceMissing
          expr: rdma_cm_scopes_without_rdma > 0
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "A pod has a VF without an RDMA device. Run doctor."}
        - alert: RDMAEndpointsNearLimit
          expr: rdma_cm_node_endpoints / rdma_cm_node_endpoints_limit > 0.9
          for: 5m
          labels: {severity: warning}
          annotations: {summary: "The node is near max-endpoints."}
        - alert: RDMAManyRetries
          expr: rate(rdma_cm_retries_total[5m]) > 10
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "A pod's CM messages are being lost. Run why."}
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
