{{- $paths := .Values.paths -}}
{{- $nri := or .Values.nri.enabled .Values.injectEnv -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "rdma-cm.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "rdma-cm.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "rdma-cm.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rdma-cm.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # One agent owns a node's journal, so the old one must stop first.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {{- include "rdma-cm.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ list .Values.settings .Values.devicePlugin | toJson | sha256sum }}
        kubectl.kubernetes.io/default-container: agent
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "rdma-cm.placement" . | nindent 6 }}
      hostPID: true
      serviceAccountName: {{ include "rdma-cm.name" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      initContainers:
        - name: install
          {{- include "rdma-cm.image" . | nindent 10 }}
          {{- include "rdma-cm.unprivileged" . | nindent 10 }}
            seLinuxOptions: {type: spc_t}
          args: [install, --cni-bin-dir, /host/cni, --lib-dir, "{{ $paths.state }}/lib"]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: cni, mountPath: /host/cni}
            - {name: state, mountPath: {{ $paths.state | quote }}}
      containers:
        - name: agent
          {{- include "rdma-cm.image" . | nindent 10 }}
          args:
            - agent
            - --config=/etc/rdma-cm-plugin/settings.yaml
            - --policy=/etc/rdma-cm-plugin/policy.yaml
            - --state-dir={{ $paths.state }}
            - --lib-dir={{ $paths.state }}/lib
            - --http=:{{ .Values.httpPort }}
            - --kubelet-dir={{ $paths.kubelet }}
            {{- if .Values.devicePlugin.enabled }}
            - --device-pools=/etc/rdma-cm-plugin/pools.yaml
            - --cdi-dir=/host/cdi
            {{- end }}
            {{- if $nri }}
            - --nri-socket=/host/nri/nri.sock
            {{- end }}
            {{- if .Values.injectEnv }}
            - --inject-env
            {{- end }}
          env:
            - {name: RDMA_CM_CNI_BIN_DIR, value: /host/cni}
          ports:
            - {name: http, containerPort: {{ .Values.httpPort }}}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 10, timeoutSeconds: 10}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            capabilities: {drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, SYS_PTRACE]}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/rdma-cm-plugin, readOnly: true}
            - {name: run, mountPath: /run/rdma-cm-plugin}
            - {name: state, mountPath: {{ $paths.state | quote }}}
            - {name: cni, mountPath: /host/cni, readOnly: true}
            - {name: netns, mountPath: {{ $paths.netns | quote }}, mountPropagation: HostToContainer}
            - {name: pod-resources, mountPath: "{{ $paths.kubelet }}/pod-resources", readOnly: true}
            {{- if .Values.privileged }}
            - {name: dev, mountPath: /dev}
            {{- end }}
            {{- if .Values.devicePlugin.enabled }}
            - {name: device-plugins, mountPath: "{{ $paths.kubelet }}/device-plugins"}
            - {name: cdi, mountPath: /host/cdi}
            {{- end }}
            {{- if $nri }}
            - {name: nri, mountPath: /host/nri, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "rdma-cm.name" . }}}}
        {{- $host := dict "run" $paths.run "state" $paths.state "cni" $paths.cniBin "netns" $paths.netns "pod-resources" (print $paths.kubelet "/pod-resources") }}
        {{- /* All of /dev, since the kernel removes /dev/infiniband along with its last device. */}}
        {{- if .Values.privileged }}{{ $_ := set $host "dev" "/dev" }}{{ end }}
        {{- if .Values.devicePlugin.enabled }}{{ $_ := set $host "cdi" $paths.cdi }}{{ $_ := set $host "device-plugins" (print $paths.kubelet "/device-plugins") }}{{ end }}
        {{- if $nri }}{{ $_ := set $host "nri" $paths.nri }}{{ end }}
        {{- range $name, $path := $host }}
        - {name: {{ $name }}, hostPath: {path: {{ $path | quote }}, type: DirectoryOrCreate}}
        {{- end }}
