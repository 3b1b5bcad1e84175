{{- $name := printf "%s-router" (include "crossdock.name" .) }}
{{- /* The policy is read, so that a pool under policy.pools can be scaled too if it is in this namespace. */}}
{{- $scaled := list }}
{{- range $pool := (include "crossdock.policy" . | fromJson).pools }}
{{- if and $pool $pool.scale $pool.endpoints }}
{{- $host := (first $pool.endpoints | urlParse).hostname | splitList "." }}
{{- if eq (rest $host | first | default $.Release.Namespace) $.Release.Namespace }}
{{- $scaled = append $scaled $pool.scale.deployment }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  {{- /* The names of EndpointSlices and pods are generated, so resourceNames cannot narrow their rules. */}}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- with $scaled }}
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: {{ toJson . }}
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: {{ toJson . }}
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
