# For promtool test rules. TestAlerts renders rules.yaml from the chart.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: "RDMAAgentDown: an agent that never came up, and one under another scrape config; not a restart, nor another program"
    interval: 1m
    input_series:
      - {series: 'up{job="kube-system/rdma-rdma-cm-plugin", instance="never"}', values: 0x20}
      - {series: 'up{job="kube-system/rdma-rdma-cm-plugin", instance="restarts"}', values: 1x7 0 0 1x10}
      - {series: 'up{job="own", instance="died"}', values: 1 1 0x18}
      - {series: 'rdma_cm_pods{job="own", instance="died"}', values: 3 3 stale}
      - {series: 'up{job="other", instance="died"}', values: 0x20}
    alert_rule_test:
      - alertname: RDMAAgentDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical, job: kube-system/rdma-rdma-cm-plugin, instance: never}
            exp_annotations: {summary: "An agent does not answer. Its node's pods can make no new connections."}
          - exp_labels: {severity: critical, job: own, instance: died}
            exp_annotations: {summary: "An agent does not answer. Its node's pods can make no new connections."}
  - name: "RDMAConnectsFailing: failures that go on; not a burst while a job starts, nor denials"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="steady", reason="no_answer"}', values: 0+2x30}
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="burst", reason="no_listener"}', values: 0 50x29}
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="denied", reason="denied"}', values: 0+2x30}
    alert_rule_test:
      - {alertname: RDMAConnectsFailing, eval_time: 5m, exp_alerts: []}
      - alertname: RDMAConnectsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: team, pod: steady}
            exp_annotations: {summary: "A pod's connections keep failing. Run kubectl rdma why."}
  - name: "RDMADenials: one denial, for a while"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="once", reason="denied"}', values: 0 0 1x28}
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="never", reason="denied"}', values: 0x30}
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="other", reason="no_answer"}', values: 0+2x30}
    alert_rule_test:
      - alertname: RDMADenials
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: team, pod: once}
            exp_annotations: {summary: "The policy has denied a connection. kubectl rdma why names the rule."}
      - {alertname: RDMADenials, eval_time: 20m, exp_alerts: []}
  - name: "RDMATransportErrors: steady loss, also on a shared device; not a little, nor a slow receiver"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_transport_errors_total{node="n1", namespace="team", pod="lossy", type="retransmissions"}', values: 0+600x30}
      - {series: 'rdma_cm_transport_errors_total{node="n1", namespace="team", pod="little", type="sequence_errors"}', values: 0+6x30}
      - {series: 'rdma_cm_transport_errors_total{node="n1", namespace="team", pod="slow", type="rnr_received"}', values: 0+600x30}
      - {series: 'rdma_cm_shared_device_transport_errors_total{device="mlx5_0", type="out_of_sequence"}', values: 0+600x30}
    alert_rule_test:
      - {alertname: RDMATransportErrors, eval_time: 3m, exp_alerts: []}
      - alertname: RDMATransportErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: team, pod: lossy}
            exp_annotations: {summary: "An RDMA device keeps losing packets. Run kubectl rdma top --sort errors."}
          - exp_labels: {severity: warning, device: mlx5_0}
            exp_annotations: {summary: "An RDMA device keeps losing packets. Run kubectl rdma top --sort errors."}
  - name: "RDMARetriesExceeded: one failed QP, for a while"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_transport_errors_total{node="n1", namespace="team", pod="failed", type="retries_exceeded"}', values: 0 0 1x28}
      - {series: 'rdma_cm_transport_errors_total{node="n1", namespace="team", pod="other", type="retransmissions"}', values: 0+1x30}
      - {series: 'rdma_cm_shared_device_transport_errors_total{device="mlx5_0", type="retries_exceeded"}', values: 4 4 5x28}
    alert_rule_test:
      - alertname: RDMARetriesExceeded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1, namespace: team, pod: failed, type: retries_exceeded}
            exp_annotations: {summary: "A QP has run out of retries and failed. Run kubectl rdma why."}
          - exp_labels: {severity: warning, device: mlx5_0, type: retries_exceeded}
            exp_annotations: {summary: "A QP has run out of retries and failed. Run kubectl rdma why."}
      - {alertname: RDMARetriesExceeded, eval_time: 20m, exp_alerts: []}
  - name: "RDMAAuditLogIncomplete: lines lost lately"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_audit_lost_total{node="n1"}', values: 0 0 9x28}
    alert_rule_test:
      - alertname: RDMAAuditLogIncomplete
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "The audit log has lost lines. Run doctor."}
      - {alertname: RDMAAuditLogIncomplete, eval_time: 20m, exp_alerts: []}
  - name: "RDMAJournalFailing: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_journal_failing{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_journal_failing{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMAJournalFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations: {summary: "The agent cannot write its journal. Free disk space before it restarts."}
  - name: "RDMAPodsNotServed: not for a restart"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_scopes_unserved{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_pods_late{node="n2"}', values: 3 0x9}
    alert_rule_test:
      - alertname: RDMAPodsNotServed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations: {summary: "The agent cannot serve one of its node's pods. Run doctor."}
  - name: "RDMAPolicyNotLoaded: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_policy_failing{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_policy_failing{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMAPolicyNotLoaded
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "The policy does not parse, and the old one is in force. Run doctor."}
  - name: "RDMAGateFailing: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_gate_failing{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_gate_failing{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMAGateFailing
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1}
            exp_annotations: {summary: "The gate does not hold a pod to its policy. Run doctor."}
  - name: "RDMAQPNotStopped: one QP, for a while; not a denial"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="once", reason="not_stopped"}', values: 0 0 1x28}
      - {series: 'rdma_cm_failures_total{node="n1", namespace="team", pod="other", reason="denied"}', values: 0+2x30}
    alert_rule_test:
      - alertname: RDMAQPNotStopped
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, node: n1, namespace: team, pod: once}
            exp_annotations: {summary: "A QP that was to be stopped may still run. Run kubectl rdma why, or delete the pod."}
      - {alertname: RDMAQPNotStopped, eval_time: 20m, exp_alerts: []}
  - name: "RDMALinkDown: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_scopes_down{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_scopes_down{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMALinkDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "A pod's RDMA interface is down or gone. Run doctor."}
  - name: "RDMAAgentsOnly: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_node_agents_only{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_node_agents_only{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMAAgentsOnly
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "Pods cannot reach peers that have no agent. Run doctor."}
  - name: "RDMADeviceMissing: on one node of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_scopes_without_rdma{node="n1"}', values: 1x10}
      - {series: 'rdma_cm_scopes_without_rdma{node="n2"}', values: 0x10}
    alert_rule_test:
      - alertname: RDMADeviceMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "A pod has a VF without an RDMA device. Run doctor."}
  - name: "RDMAEndpointsNearLimit: as the node fills"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_node_endpoints{node="n1"}', values: 80x9 95x10}
      - {series: 'rdma_cm_node_endpoints_limit{node="n1"}', values: 100x20}
    alert_rule_test:
      - {alertname: RDMAEndpointsNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: RDMAEndpointsNearLimit
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "The node is near max-endpoints."}
  - name: "RDMAManyRetries: on one pod of two"
    interval: 1m
    input_series:
      - {series: 'rdma_cm_retries_total{pod="many"}', values: 0+1200x20}
      - {series: 'rdma_cm_retries_total{pod="few"}', values: 0+60x20}
    alert_rule_test:
      - alertname: RDMAManyRetries
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, pod: many}
            exp_annotations: {summary: "A pod's CM messages are being lost. Run why."}
