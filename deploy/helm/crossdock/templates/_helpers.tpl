{{/* Short enough that "-pool-" and a pool's name still fit in a DNS label. */}}
{{- define "crossdock.name" -}}
{{- .Release.Name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "crossdock.selector" -}}
app.kubernetes.io/name: crossdock
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and a target of the Dockerfile. */}}
{{- define "crossdock.image" -}}
{{- $images := (first .).Values.images -}}
{{ $images.prefix }}crossdock-{{ last . }}:{{ $images.tag | default (first .).Chart.AppVersion }}
{{- end }}

{{- define "crossdock.secret" -}}
{{- .Values.existingSecret | default (include "crossdock.name" .) -}}
{{- end }}

{{/* Every pool with its defaults filled in, as JSON. */}}
{{- define "crossdock.pools" -}}
{{- $pools := dict -}}
{{- range $name, $given := .Values.pools }}
{{- if $given }}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) $given }}
{{- $model := required "Set model to the name of a Hugging Face model." ($pool.model | default $.Values.model) }}
{{- $_ := set $pool "model" $model }}
{{- $_ := set $pool "component" (printf "pool-%s" $name) }}
{{- $_ := set $pool "service" (printf "%s-pool-%s" (include "crossdock.name" $) $name) }}
{{- if and (eq $pool.engine "vllm") (not $pool.image) }}
{{- fail (printf "pools.%s.image: name the vLLM image to run." $name) }}
{{- end }}
{{- if and (eq $pool.engine "crossdock") (gt (int $pool.chips) 1) }}
{{- fail (printf "pools.%s.chips: a Crossdock worker uses one chip. For more, use engine: vllm." $name) }}
{{- end }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{- define "crossdock.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
fsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "crossdock.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "crossdock.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "crossdock.name" (first .) }}-{{ last . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "crossdock.selector" . | nindent 6 }}
{{- end }}
