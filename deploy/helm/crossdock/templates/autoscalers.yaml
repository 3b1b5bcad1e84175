{{- range $name, $pool := include "crossdock.pools" . | fromJson }}
{{- if eq $pool.scaledBy "keda" }}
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
        url: http://{{ include "crossdock.name" $ }}-monitor.{{ $.Release.Namespace }}.svc:9090/scale/{{ $name }}
        valueLocation: endpoints
        targetValue: "1"
{{- end }}
{{- end }}
