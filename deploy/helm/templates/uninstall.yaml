{{- /* helm uninstall runs this pod first, and stops if it fails. Helm's error has its name, and from Helm 3.18 its log. */}}
{{- $name := print (include "rdma-cm.name" .) "-check-that-no-pod-uses-it" }}
{{- define "rdma-cm.uninstallHook" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels: {{ toJson ((index . 0).Values.commonLabels | default dict) }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ index . 2 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rdma-cm.uninstallHook" (list . $name 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "rdma-cm.uninstallHook" (list . $name 0) | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "rdma-cm.uninstallHook" (list . $name 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: Pod
metadata: {{- include "rdma-cm.uninstallHook" (list . $name 2) | nindent 2 }}
spec:
  {{- include "rdma-cm.placement" . | nindent 2 }}
  serviceAccountName: {{ $name }}
  restartPolicy: Never
  containers:
    - name: check
      {{- include "rdma-cm.image" . | nindent 6 }}
      {{- include "rdma-cm.unprivileged" . | nindent 6 }}
      command: [/usr/bin/rdma-cm-plugin-controller, check-unused]
      args: ["--release={{ .Release.Name }}", "--namespace={{ .Release.Namespace }}"]
      env: {{ toJson (.Values.extraEnv | default list) }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  volumes: {{- include "rdma-cm.apiToken" . | nindent 4 }}
