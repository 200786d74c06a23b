{{- /* On RoCE no packet says which partition it is in, so a VLAN or the partition's addresses must. */}}

{{- /* Takes the root and a network. It gives, in JSON, what the chart can tell of the network's place. */}}
{{- define "rdma-cm.placeOf" -}}
{{- $root := index . 0 }}{{ $network := index . 1 }}
{{- $place := dict "name" (include "rdma-cm.networkName" .) "partition" 32767 "vlan" 0 "isRoCE" false "cidrs" list "stated" list }}
{{- range $root.Values.devicePlugin.pools }}
  {{- if and (eq .name ($network.resourceName | default "")) (eq (.linkType | default "") "ethernet") }}{{ $_ := set $place "isRoCE" true }}{{ end }}
{{- end }}
{{- range append (($network.config).plugins | default list) ($network.config | default dict) }}
  {{- with .pkey }}{{ $_ := set $place "partition" (mod (int .) 32768) }}{{ end }}
  {{- with .vlan }}{{ $_ := set $place "vlan" (int .) }}{{ end }}
  {{- if or .vlan .softRoCE (has .type (list "sriov" "macvlan" "ipvlan")) }}{{ $_ := set $place "isRoCE" true }}{{ end }}
  {{- with .ipam }}{{ $_ := set $place "cidrs" (include "rdma-cm.ipamCIDRs" . | splitList " " | compact | concat $place.cidrs) }}{{ end }}
  {{- with .policy }}{{ $_ := set $place "stated" (concat $place.stated (.partitions | default list)) }}{{ end }}
{{- end }}
{{- toJson $place }}
{{- end }}

{{- /* Takes two places in one VLAN. */}}
{{- define "rdma-cm.checkApart" -}}
{{- $a := index . 0 }}{{ $b := index . 1 }}
{{- range $ofA := without ($a.cidrs | default list) "unknown" }}
  {{- $bitsA := include "rdma-cm.prefixBits" $ofA }}
  {{- range $ofB := without ($b.cidrs | default list) "unknown" }}
    {{- $bitsB := include "rdma-cm.prefixBits" $ofB }}
    {{- if or (hasPrefix $bitsA $bitsB) (hasPrefix $bitsB $bitsA) }}
      {{- fail (printf "networks %s and %s are in different partitions, but %s and %s overlap in one VLAN, where nothing would tell their pods apart; give them addresses or VLANs of their own" $a.name $b.name $ofA $ofB) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- /* The agent's policy. A RoCE partition that has no VLAN to itself, and no addresses, gets those of its networks. */}}
{{- define "rdma-cm.policy" -}}
{{- $policy := deepCopy .Values.policy }}
{{- $places := list }}
{{- range .Values.networks }}{{ $places = append $places (include "rdma-cm.placeOf" (list $ .) | fromJson) }}{{ end }}

{{- /* These are by partition. One is skipped if its addresses are stated, or if some of them cannot be told. */}}
{{- $cidrs := dict }}{{ $needed := dict }}{{ $skipped := dict "32767" true }}
{{- $stated := $policy.partitions | default list }}
{{- range $place := $places }}
  {{- $key := toString (int $place.partition) }}
  {{- $_ := set $cidrs $key (concat (get $cidrs $key | default list) ($place.cidrs | default list)) }}
  {{- $stated = concat $stated ($place.stated | default list) }}
  {{- if or (not $place.isRoCE) (not $place.cidrs) (has "unknown" $place.cidrs) }}{{ $_ := set $skipped $key true }}{{ end }}
  {{- if not $place.vlan }}{{ $_ := set $needed $key true }}{{ end }}
  {{- range $other := $places }}
    {{- if and $place.isRoCE $other.isRoCE (eq $place.vlan $other.vlan) (ne $place.partition $other.partition) }}
      {{- include "rdma-cm.checkApart" (list $place $other) }}
      {{- $_ := set $needed $key true }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $stated }}{{ if .addresses }}{{ $_ := set $skipped (toString (mod (int .pkey) 32768)) true }}{{ end }}{{ end }}

{{- range $key, $addresses := $cidrs }}
  {{- if and (hasKey $needed $key) (not (hasKey $skipped $key)) }}
    {{- $partition := dict "pkey" (printf "%#x" (add (atoi $key) 32768)) "addresses" (uniq $addresses) }}
    {{- $_ := set $policy "partitions" (append ($policy.partitions | default list) $partition) }}
  {{- end }}
{{- end }}
{{- toYaml $policy }}
{{- end }}
