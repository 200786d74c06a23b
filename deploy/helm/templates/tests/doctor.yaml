apiVersion: v1
kind: Pod
metadata:
  name: {{ include "rdma-cm.name" . }}-test
  namespace: {{ .Release.Namespace }}
  {{- with .Values.commonLabels }}
  labels: {{ toJson . }}
  {{- end }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "rdma-cm.placement" . | nindent 2 }}
  serviceAccountName: {{ include "rdma-cm.name" . }}
  restartPolicy: Never
  containers:
    - name: doctor
      {{- include "rdma-cm.image" . | nindent 6 }}
      {{- include "rdma-cm.unprivileged" . | nindent 6 }}
        seLinuxOptions: {type: spc_t}
      args: [doctor, --cni-bin-dir, /host/cni]
      volumeMounts:
        - {name: run, mountPath: /run/rdma-cm-plugin, readOnly: true}
        - {name: cni, mountPath: /host/cni, readOnly: true}
  volumes:
    - {name: run, hostPath: {path: {{ .Values.paths.run | quote }}}}
    - {name: cni, hostPath: {path: {{ .Values.paths.cniBin | quote }}}}
