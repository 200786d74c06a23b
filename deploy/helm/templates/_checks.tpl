{{- /* These fail for values that are known to go wrong. Each takes the root, unless it says otherwise. */}}

{{- define "rdma-cm.checkValues" -}}
{{- include "rdma-cm.checkPolicy" .Values.policy }}
{{- range .Values.networks }}
  {{- include "rdma-cm.checkIPAM" (list $ .) }}
  {{- range append ((.config).plugins | default list) (.config | default dict) }}
    {{- include "rdma-cm.checkPKey" .pkey }}
    {{- with .policy }}{{ include "rdma-cm.checkPolicy" . }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* Takes the root and a network. */}}
{{- define "rdma-cm.checkIPAM" -}}
{{- $root := index . 0 }}{{ $network := index . 1 }}
{{- $types := include "rdma-cm.ipamTypes" $network }}
{{- if and (contains " whereabouts " $types) (include "rdma-cm.isDRAPool" (list $root $network.resourceName)) }}
  {{- fail (printf "network %s: whereabouts frees the addresses of claims, and gives them out again; use the ipam type node-blocks" $network.name) }}
{{- end }}
{{- if and (contains " host-local " $types) (not $network.oneNode) }}
  {{- $nodes := include "rdma-cm.countNodes" $root | int }}
  {{- if gt $nodes 1 }}
    {{- fail (printf "network %s: host-local would give out the same addresses on each of %d nodes; use the ipam type node-blocks, or set the network's oneNode if only one node has it" $network.name $nodes) }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* Counts those of nodeSelector. Under helm template, which asks no cluster, that is none. */}}
{{- define "rdma-cm.countNodes" -}}
{{- $count := 0 }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
  {{- $selected := true }}
  {{- range $key, $value := $.Values.nodeSelector }}
    {{- if ne (get ($node.metadata.labels | default dict) $key) (toString $value) }}{{ $selected = false }}{{ end }}
  {{- end }}
  {{- if $selected }}{{ $count = add1 $count }}{{ end }}
{{- end }}
{{- $count }}
{{- end }}

{{- /* Takes a P_Key, or nothing. Helm has already made one number of 0x10 and 16. */}}
{{- define "rdma-cm.checkPKey" -}}
{{- if and . (not (kindIs "string" .)) (ge (int .) 10) (le (int .) 9999) }}
  {{- fail (printf "the pkey %d is ambiguous: write it in quotes, as \"0x%d\" or \"%#x\"" (int .) (int .) (int .)) }}
{{- end }}
{{- end }}

{{- /* Takes a policy. Helm has already read 0443 as the octal for 291, so only the well-known ports can be told. */}}
{{- define "rdma-cm.checkPolicy" -}}
{{- range .partitions }}{{ include "rdma-cm.checkPKey" .pkey }}{{ end }}
{{- range .rules }}{{ range .ports }}{{ if not (kindIs "string" .) }}
  {{- if eq (int .) 0 }}{{ fail "nothing listens on port 0: leave ports out to match every port" }}{{ end }}
  {{- $meant := printf "%o" (int .) }}
  {{- if has $meant (list "22" "443" "445" "4420" "7174" "7471") }}
    {{- fail (printf "the port %d is how YAML reads 0%s: write %s, or \"%d\" in quotes" (int .) $meant $meant (int .)) }}
  {{- end }}
{{- end }}{{ end }}{{ end }}
{{- end }}
