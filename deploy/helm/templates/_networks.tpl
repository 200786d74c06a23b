{{- /* Takes the root and a pool's name. It gives "true" for a pool that goes to claims, and else nothing. */}}
{{- define "rdma-cm.isDRAPool" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}
{{- with $root.Values.dra }}{{ if .enabled }}
{{- $all := list }}{{ range $root.Values.devicePlugin.pools }}{{ $all = append $all .name }}{{ end }}
{{- range .pools }}{{ if not (has . $all) }}{{ fail (printf "dra.pools: %s is not among devicePlugin.pools" .) }}{{ end }}{{ end }}
{{- if has $name (.pools | default $all) }}true{{ end }}
{{- end }}{{ end }}
{{- end }}

{{- /* The agent's file of pools. */}}
{{- define "rdma-cm.pools" -}}
{{- $pools := list }}
{{- range $pool := deepCopy .Values.devicePlugin.pools }}
  {{- if eq (toString $pool.requireRDMA) "auto" }}
    {{- $_ := set $pool "requireRDMA" true }}
    {{- range $.Values.networks }}{{ if eq (.resourceName | default "") $pool.name }}
      {{- range append ((.config).plugins | default list) (.config | default dict) }}
        {{- if or .softRoCE .allowUDP }}{{ $_ := set $pool "requireRDMA" false }}{{ end }}
      {{- end }}
    {{- end }}{{ end }}
  {{- end }}
  {{- if include "rdma-cm.isDRAPool" (list $ $pool.name) }}{{ $_ := set $pool "dra" true }}{{ end }}
  {{- if or $pool.dra $.Values.devicePlugin.enabled }}{{ $pools = append $pools $pool }}{{ end }}
{{- end }}
{{- toYaml $pools }}
{{- end }}

{{- /* Takes the root and a network, and gives its CNI config in JSON. Multus takes that for a list only if it has no type. */}}
{{- define "rdma-cm.cniConfig" -}}
{{- $root := index . 0 }}{{ $network := index . 1 }}
{{- $config := deepCopy ($network.config | default dict) }}
{{- $head := dict "cniVersion" "1.0.0" "name" $network.name }}
{{- /* libcni passes a plugin only the capabilities that it declares. */}}
{{- $ours := dict "type" "rdma-cm-plugin" "agentSocket" (print $root.Values.paths.run "/agent.sock") "stateDir" $root.Values.paths.state "capabilities" (dict "CNIDeviceInfoFile" true) }}
{{- if $config.plugins }}
  {{- with omit $config "plugins" "cniVersion" "cniVersions" "name" "disableCheck" "disableGC" }}
    {{- fail (printf "network %s: %s beside plugins would be ignored; move that into a plugin's entry" $network.name (keys . | sortAlpha | join ", ")) }}
  {{- end }}
  {{- $plugins := list }}{{ $hasOurs := false }}
  {{- range $plugin := $config.plugins }}
    {{- if eq ($plugin.type | default $ours.type) $ours.type }}{{ $plugin = mergeOverwrite (deepCopy $ours) $plugin }}{{ $hasOurs = true }}{{ end }}
    {{- $plugins = append $plugins $plugin }}
  {{- end }}
  {{- if not $hasOurs }}{{ fail (printf "network %s: plugins lacks {type: rdma-cm-plugin}" $network.name) }}{{ end }}
  {{- set (mergeOverwrite $head $config) "plugins" $plugins | toJson }}
{{- else }}
  {{- mergeOverwrite $head $ours $config | toJson }}
{{- end }}
{{- end }}

{{- /* These two take the root and a network. */}}
{{- define "rdma-cm.networkName" -}}
{{- $network := index . 1 }}{{ $network.namespace | default (index . 0).Release.Namespace }}/{{ $network.name }}
{{- end }}

{{- define "rdma-cm.className" -}}
{{- $network := index . 1 }}{{ $network.name }}.{{ $network.namespace | default (index . 0).Release.Namespace }}.rdma-cm-plugin.io
{{- end }}

{{- /* The agent's file of the networks that claims may use. */}}
{{- define "rdma-cm.claimNetworks" -}}
{{- $all := list }}
{{- range .Values.networks }}{{ if include "rdma-cm.isDRAPool" (list $ .resourceName) }}
  {{- $namespaces := prepend (.sharedWith | default list) (.namespace | default $.Release.Namespace) }}
  {{- $config := include "rdma-cm.cniConfig" (list $ .) | fromJson }}
  {{- $all = append $all (dict "name" (include "rdma-cm.networkName" (list $ .)) "namespaces" $namespaces "pool" .resourceName "config" $config) }}
{{- end }}{{ end }}
{{- toJson $all }}
{{- end }}

{{- /* Takes a network, and gives the types of its IPAM plugins, each between spaces. */}}
{{- define "rdma-cm.ipamTypes" -}}
{{- range append ((.config).plugins | default list) (.config | default dict) }}{{ with (.ipam).type }} {{ . }} {{ end }}{{ end }}
{{- end }}

{{- /* Gives "true" if the controller is to give out address blocks, and else nothing. */}}
{{- define "rdma-cm.hasNodeBlocks" -}}
{{- $has := (.Values.nodeBlocks).enabled }}
{{- range .Values.networks }}{{ if contains " node-blocks " (include "rdma-cm.ipamTypes" .) }}{{ $has = true }}{{ end }}{{ end }}
{{- if $has }}true{{ end }}
{{- end }}
