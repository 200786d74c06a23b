{{- /* Ranges of IP addresses. */}}

{{- /* Takes an IPv4 address, and gives it as a number. */}}
{{- define "rdma-cm.ipv4Number" -}}
{{- $number := 0 }}
{{- range splitList "." . }}{{ $number = add (mul $number 256) (atoi .) }}{{ end }}
{{- $number }}
{{- end }}

{{- /* Takes a CIDR, and gives its family and the bits of its prefix. Two ranges overlap if one of these begins with the other. */}}
{{- define "rdma-cm.prefixBits" -}}
{{- $address := first (splitList "/" .) }}{{ $length := atoi (last (splitList "/" .)) }}
{{- if contains ":" $address }}
  {{- $halves := splitList "::" $address }}
  {{- $head := compact (splitList ":" (first $halves)) }}{{ $tail := list }}
  {{- if gt (len $halves) 1 }}{{ $tail = compact (splitList ":" (last $halves)) }}{{ end }}
  {{- $bits := "" }}
  {{- range $head }}{{ $bits = printf "%s%016b" $bits (int (print "0x" .)) }}{{ end }}
  {{- $bits = print $bits (repeat (int (max 0 (mul 16 (sub 8 (add (len $head) (len $tail)))))) "0") }}
  {{- range $tail }}{{ $bits = printf "%s%016b" $bits (int (print "0x" .)) }}{{ end }}
  {{- print "IPv6:" (trunc $length $bits) }}
{{- else }}
  {{- print "IPv4:" (trunc $length (printf "%032b" (include "rdma-cm.ipv4Number" $address | int64))) }}
{{- end }}
{{- end }}

{{- /* Takes a subnet, and the first and last addresses that are given out of it, either of which may be nothing.
       It gives CIDRs between spaces, or "unknown". */}}
{{- define "rdma-cm.cidrsOf" -}}
{{- $subnet := index . 0 | default "" }}{{ $from := index . 1 }}{{ $to := index . 2 }}
{{- if not (regexMatch `^[0-9a-fA-F:.]+/[0-9]+$` $subnet) }} unknown
{{- else if not (or $from $to) }} {{ $subnet }}
{{- else if contains ":" $subnet }} unknown
{{- else }}
  {{- $count := 1 }}
  {{- range until (int (sub 32 (atoi (last (splitList "/" $subnet))))) }}{{ $count = mul $count 2 }}{{ end }}
  {{- $next := mul (div (include "rdma-cm.ipv4Number" (first (splitList "/" $subnet)) | int64) $count) $count }}
  {{- $end := add $next $count }}
  {{- with $from }}{{ $next = include "rdma-cm.ipv4Number" . | int64 }}{{ end }}
  {{- with $to }}{{ $end = include "rdma-cm.ipv4Number" . | int64 | add1 }}{{ end }}
  {{- /* Each round takes the largest block that begins at $next and fits. No range has more than 62. */}}
  {{- range until 62 }}{{ if lt $next $end }}
    {{- $size := 1 }}{{ $length := 32 }}
    {{- range until 32 }}
      {{- if and (eq (mod $next (mul $size 2)) 0) (le (add $next (mul $size 2)) $end) }}{{ $size = mul $size 2 }}{{ $length = sub $length 1 }}{{ end }}
    {{- end }}
    {{- printf " %d.%d.%d.%d/%d" (div $next 16777216) (mod (div $next 65536) 256) (mod (div $next 256) 256) (mod $next 256) $length }}
    {{- $next = add $next $size }}
  {{- end }}{{ end }}
{{- end }}
{{- end }}

{{- /* Takes an ipam section, and gives what cidrsOf does for each of its ranges. */}}
{{- define "rdma-cm.ipamCIDRs" -}}
{{- $ranges := list }}
{{- if has .type (list "host-local" "node-blocks") }}
  {{- if .subnet }}{{ $ranges = append $ranges . }}{{ end }}
  {{- range .ranges }}{{ $ranges = concat $ranges . }}{{ end }}
  {{- range $ranges }}{{ include "rdma-cm.cidrsOf" (list .subnet .rangeStart .rangeEnd) }}{{ end }}
{{- else if eq (.type | default "") "whereabouts" }}
  {{- if .range }}{{ $ranges = append $ranges . }}{{ end }}
  {{- $ranges = concat $ranges (.ipRanges | default list) }}
  {{- range $ranges }}
    {{- $parts := splitList "-" (.range | default "") }}
    {{- if eq (len $parts) 2 }}{{ include "rdma-cm.cidrsOf" (list (last $parts) (first $parts) (first (splitList "/" (last $parts)))) }}
    {{- else }}{{ include "rdma-cm.cidrsOf" (list .range .range_start .range_end) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not $ranges }} unknown{{ end }}
{{- end }}
