{{- $pools := dict }}
{{- range $name, $pool := include "crossdock.pools" . | fromJson }}
{{- $url := printf "dns+http://%s.%s.svc:8000" $pool.service $.Release.Namespace }}
{{- /* A pool at zero has no endpoint to ask for its models, so they are named. */}}
{{- $entry := dict "accelerator" $pool.accelerator "engine" $pool.engine "endpoints" (list $url) "models" (list $pool.model) "max_concurrency" $pool.maxConcurrency }}
{{- if $pool.autoscale.enabled }}{{ $_ := set $entry "billing" "on_demand" }}{{ end }}
{{- if eq $pool.engine "vllm" }}{{ $_ := set $entry "priority" "low_first" }}{{ end }}
{{- $_ := set $pools $name (mergeOverwrite $entry $pool.policy) }}
{{- end }}
{{- $policy := mergeOverwrite (dict "version" 1 "pools" $pools) .Values.policy }}
{{- range $name, $lane := $policy.lanes }}
{{- $canary := list ($lane.canary | default dict).pool | compact }}
{{- range concat $canary ($lane.pools | default list) ($lane.spill | default list) ($lane.backfill | default list) }}
{{- if not (hasKey $policy.pools .) }}
{{- fail (printf "policy.lanes.%s names the pool %s, which does not exist." $name .) }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "crossdock.name" . }}-policy
data:
  policy.yaml: |
    {{- $policy | toYaml | nindent 4 }}
