{{- if .Values.networkPolicy.enabled }}
{{- $router := include "crossdock.selector" (list . "router") }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- $keda := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.keda.namespace)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "crossdock.name" . }}-router
spec:
  podSelector:
    matchLabels: {{- $router | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: 8080}, {port: 50051}]
    - from: {{ append $scrapers $keda | toJson }}
      ports: [{port: 9090}]
{{- /* Engines have no keys, so callers must not reach them past the router. */}}
{{- range $pool := include "crossdock.pools" . | fromJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $pool.service }}
spec:
  podSelector:
    matchLabels: {{- include "crossdock.selector" (list $ $pool.component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ append $scrapers (dict "podSelector" (dict "matchLabels" (fromYaml $router))) | toJson }}
      ports: [{port: 8000}]
{{- end }}
{{- end }}
