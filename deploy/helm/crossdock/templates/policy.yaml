{{- $policy := include "crossdock.policy" . | fromJson }}
{{- range $name, $pool := $policy.pools }}
{{- if and $pool $pool.quota }}
{{- if not (hasKey ($policy.quotas | default dict) $pool.quota) }}
{{- fail (printf "The pool %s names the quota %s. Give its size in policy.quotas." $name $pool.quota) }}
{{- end }}
{{- end }}
{{- end }}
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
