{{- $paths := .Values.paths -}}
{{- $dra := (.Values.dra).enabled -}}
{{- $byLabel := (.Values.networkPolicy).enabled -}}
{{- $blocks := include "rdma-cm.hasNodeBlocks" . -}}
{{- $hasController := or $dra $byLabel $blocks -}}
{{- $nri := or .Values.nri.enabled .Values.injectEnv $dra -}}
{{- $hasPools := or .Values.devicePlugin.enabled $dra -}}
{{- if and $dra (not .Values.privileged) }}{{ fail "dra.enabled needs privileged, to run CNI plugins on the host" }}{{ end -}}
{{- include "rdma-cm.checkValues" . -}}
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
      labels: {{- merge (include "rdma-cm.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ list .Values.settings (include "rdma-cm.pools" .) | toJson | sha256sum }}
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
            - --bpf-dir=/proc/1/root/sys/fs/bpf
            - --http=:{{ .Values.httpPort }}
            - --metrics-token-file=/etc/rdma-cm-plugin-metrics/token
            - --kubelet-dir={{ $paths.kubelet }}
            {{- if $hasPools }}
            - --device-pools=/etc/rdma-cm-plugin/pools.yaml
            - --cdi-dir=/host/cdi
            {{- end }}
            {{- if or $hasPools $nri }}
            {{- range $paths.runtimeSockets }}
            - --runtime-sockets=/proc/1/root{{ . }}
            {{- end }}
            {{- end }}
            {{- if $dra }}
            - --claim-networks=/etc/rdma-cm-plugin/claim-networks.yaml
            - --cni-bin-dir={{ $paths.cniBin }}
            - --host-mounts=/proc/1/ns/mnt
            {{- end }}
            {{- if $byLabel }}
            - --network-policy
            {{- end }}
            {{- if $hasController }}
            - --expect-controller
            {{- end }}
            {{- if $nri }}
            - --nri-socket=/host/nri/nri.sock
            {{- end }}
            {{- if .Values.injectEnv }}
            - --inject-env
            {{- end }}
          env:
            - {name: RDMA_CM_CNI_BIN_DIR, value: /host/cni}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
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
            - {name: metrics-token, mountPath: /etc/rdma-cm-plugin-metrics, readOnly: true}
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
            {{- end }}
            {{- if $hasPools }}
            - {name: cdi, mountPath: /host/cdi}
            {{- end }}
            {{- if $nri }}
            - {name: nri, mountPath: /host/nri, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if $hasController }}
        - name: controller
          {{- include "rdma-cm.image" . | nindent 10 }}
          {{- include "rdma-cm.unprivileged" . | nindent 10 }}
            seLinuxOptions: {type: spc_t}
          command: [/usr/bin/rdma-cm-plugin-controller]
          args:
            - --node=$(NODE_NAME)
            {{- if $dra }}
            - --dra
            - --kubelet-dir={{ $paths.kubelet }}
            {{- end }}
            {{- if $byLabel }}
            - --network-policy
            {{- end }}
            {{- if $blocks }}
            - --node-blocks={{ .Release.Namespace }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          resources: {{ toJson ((.Values.controller).resources | default dict) }}
          volumeMounts:
            - {name: run, mountPath: /run/rdma-cm-plugin, readOnly: {{ not $blocks }}}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- if $dra }}
            - {name: dra-plugin, mountPath: "{{ $paths.kubelet }}/plugins/rdma-cm-plugin.io"}
            - {name: dra-registry, mountPath: "{{ $paths.kubelet }}/plugins_registry"}
            {{- end }}
        {{- end }}
      volumes:
        {{- if $hasController }}
        {{- include "rdma-cm.apiToken" . | nindent 8 }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        - {name: config, configMap: {name: {{ include "rdma-cm.name" . }}}}
        - {name: metrics-token, secret: {secretName: {{ include "rdma-cm.tokenSecret" . }}, defaultMode: 256}}
        {{- $host := dict "run" $paths.run "state" $paths.state "cni" $paths.cniBin "netns" $paths.netns "pod-resources" (print $paths.kubelet "/pod-resources") }}
        {{- /* All of /dev, since the kernel removes /dev/infiniband along with its last device. */}}
        {{- if .Values.privileged }}{{ $_ := set $host "dev" "/dev" }}{{ end }}
        {{- if $hasPools }}{{ $_ := set $host "cdi" $paths.cdi }}{{ end }}
        {{- if .Values.devicePlugin.enabled }}{{ $_ := set $host "device-plugins" ($paths.devicePlugins | default "/var/lib/kubelet/device-plugins") }}{{ end }}
        {{- if $dra }}{{ $_ := set $host "dra-plugin" (print $paths.kubelet "/plugins/rdma-cm-plugin.io") }}{{ $_ := set $host "dra-registry" (print $paths.kubelet "/plugins_registry") }}{{ end }}
        {{- if $nri }}{{ $_ := set $host "nri" $paths.nri }}{{ end }}
        {{- range $name, $path := $host }}
        - {name: {{ $name }}, hostPath: {path: {{ $path | quote }}, type: DirectoryOrCreate}}
        {{- end }}
