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

{{/*
By provider, the label of its spot nodes and the grace period that its notice leaves. GKE gives an
ordinary pod 15 s. AWS gives two minutes, of which some pass before the node is drained.
*/}}
{{- define "crossdock.spotNodes" -}}
gke: {label: cloud.google.com/gke-spot, value: "true", graceSeconds: 15}
eks: {label: eks.amazonaws.com/capacityType, value: SPOT, graceSeconds: 100}
karpenter: {label: karpenter.sh/capacity-type, value: spot, graceSeconds: 100}
{{- end }}

{{/*
Every pool with its defaults filled in, as JSON. `helm upgrade --reuse-values` replaces values.yaml
with the installed release's, so the templates must work without any key that a release has added.
*/}}
{{- define "crossdock.pools" -}}
{{- $pools := dict -}}
{{- range $name, $given := .Values.pools }}
{{- if $given }}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) $given }}
{{- $model := required "Set model to the name of a Hugging Face model." ($pool.model | default $.Values.model) }}
{{- $_ := set $pool "model" $model }}
{{- $_ := set $pool "component" (printf "pool-%s" $name) }}
{{- $_ := set $pool "service" (printf "%s-pool-%s" (include "crossdock.name" $) $name) }}
{{- $_ := set $pool "scaledBy" (ternary ($pool.autoscale.by | default "router") "" $pool.autoscale.enabled) }}
{{- if and $pool.scaledBy (gt (int $pool.autoscale.min) (int $pool.autoscale.max)) }}
{{- fail (printf "pools.%s.autoscale: min is more than max." $name) }}
{{- end }}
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

{{/* The policy file, as JSON. */}}
{{- define "crossdock.policy" -}}
{{- $pools := dict }}
{{- range $name, $pool := include "crossdock.pools" . | fromJson }}
{{- $url := printf "k8s+http://%s.%s:8000" $pool.service $.Release.Namespace }}
{{- /* A pool at zero has no endpoint to ask for its models, so they are named. */}}
{{- $entry := dict "accelerator" $pool.accelerator "engine" $pool.engine "endpoints" (list $url) "models" (list $pool.model) "max_concurrency" $pool.maxConcurrency }}
{{- if $pool.scaledBy }}{{ $_ := set $entry "billing" "on_demand" }}{{ end }}
{{- if $pool.spot }}{{ $_ := set $entry "billing" "spot" }}{{ end }}
{{- if eq $pool.scaledBy "router" }}
{{- $_ := set $entry "scale" (dict "deployment" $pool.service "min" (int $pool.autoscale.min) "max" (int $pool.autoscale.max)) }}
{{- end }}
{{- with $pool.quota }}{{ $_ := set $entry "quota" . }}{{ end }}
{{- if eq $pool.engine "vllm" }}{{ $_ := set $entry "priority" "low_first" }}{{ end }}
{{- $_ := set $pools $name (mergeOverwrite $entry $pool.policy) }}
{{- end }}
{{- mergeOverwrite (dict "version" 1 "pools" $pools) .Values.policy | toJson }}
{{- end }}

{{/*
Takes a pool, and returns how its pods stop, as JSON. The preStop sleep lets routers see that a pod
is terminating, which takes them under a second. Work that cannot resume then gets time to finish:
after SIGTERM if vLLM has --shutdown-timeout, and otherwise before it, since SIGTERM aborts requests.
Crossdock's worker needs neither, because on SIGTERM it refuses new requests and finishes the rest.
*/}}
{{- define "crossdock.shutdown" -}}
{{- $timeout := ternary (int .shutdownSeconds) 0 (eq .engine "vllm") }}
{{- $grace := ternary (add $timeout 30) 120 (gt $timeout 0) }}
{{- $sleep := 5 }}
{{- $finish := $timeout | default 60 }}
{{- with .spot }}
{{- $grace = min $grace (get (include "crossdock.spotNodes" . | fromYaml) .).graceSeconds }}
{{- $sleep = 2 }}
{{- /* The engine has three seconds to exit. */}}
{{- $finish = min $finish (sub $grace (add $sleep 3)) }}
{{- end }}
{{- if $timeout }}
{{- dict "grace" $grace "sleep" $sleep "timeout" $finish | toJson }}
{{- else }}
{{- dict "grace" $grace "sleep" (add $sleep $finish) | toJson }}
{{- end }}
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
