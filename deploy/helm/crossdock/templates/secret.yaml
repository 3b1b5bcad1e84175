{{- if and .Values.existingSecret .Values.secrets }}
{{- fail "Set existingSecret or secrets, not both." }}
{{- else if not .Values.existingSecret }}
{{- $_ := required "Set existingSecret, or secrets.CROSSDOCK_REDIS to the URL of a Redis." .Values.secrets.CROSSDOCK_REDIS }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "crossdock.name" . }}
data:
  {{- range $key, $value := .Values.secrets }}
  {{ $key | quote }}: {{ $value | b64enc | quote }}
  {{- end }}
{{- end }}
