{{- $tls := not (empty .Values.router.tlsSecret) }}
{{- range $name, $pool := include "crossdock.pools" . | fromJson }}
{{- if $pool.autoscale.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $pool.service }}
spec:
  scaleTargetRef: {name: {{ $pool.service }}}
  minReplicaCount: {{ int $pool.autoscale.min }}
  maxReplicaCount: {{ int $pool.autoscale.max }}
  pollingInterval: 15
  cooldownPeriod: {{ int $pool.autoscale.cooldownSeconds }}
  triggers:
    # The router answers with a number of pods, so the target is one for each.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: {{ ternary "https" "http" $tls }}://{{ include "crossdock.name" $ }}.{{ $.Release.Namespace }}.svc:8080/scale/{{ $name }}
        valueLocation: endpoints
        targetValue: "1"
        unsafeSsl: {{ not $.Values.keda.verifyTls | quote }}
{{- end }}
{{- end }}
