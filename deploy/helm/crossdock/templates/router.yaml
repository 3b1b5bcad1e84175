{{- $name := include "crossdock.name" . }}
{{- $router := .Values.router }}
{{- $selector := include "crossdock.selector" (list . "router") }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $router.tlsSecret) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-router
  annotations: {{ toJson $router.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  type: {{ $router.serviceType }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
{{- /* This port needs no key, so it stays inside the cluster whatever router.serviceType is. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-monitor
  labels: {{- $selector | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: monitor, port: 9090, targetPort: monitor}
---
{{ include "crossdock.disruptionBudget" (list . "router") }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- $selector | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      {{- /* Variables need a restart to change. The policy does not. */}}
      annotations: {{ merge (dict "checksum/secrets" (toJson .Values.secrets | sha256sum)) $router.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}-router
      automountServiceAccountToken: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $router.drainDelaySeconds $router.drainTimeoutSeconds 10 }}
      securityContext: {{- include "crossdock.podSecurity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
      nodeSelector: {{ toJson $router.nodeSelector }}
      tolerations: {{ toJson $router.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: router
          image: {{ include "crossdock.image" (list . "router") | quote }}
          args:
            - serve
            - {{ required "Set blobs to an s3:// or gs:// URL." .Values.blobs | printf "--blobs=%s" | quote }}
            - {{ printf "--retention=%s" $router.retention | quote }}
            - --monitor=0.0.0.0:9090
            - --drain-delay={{ int $router.drainDelaySeconds }}s
            - --drain-timeout={{ int $router.drainTimeoutSeconds }}s
            {{- if $router.tlsSecret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
          envFrom:
            - secretRef: {name: {{ include "crossdock.secret" . | quote }}}
          env:
            {{- /* Named, so that a Secret without it stops the pod. Otherwise each replica would run a private Redis. */}}
            - name: CROSSDOCK_REDIS
              valueFrom:
                secretKeyRef: {name: {{ include "crossdock.secret" . | quote }}, key: CROSSDOCK_REDIS}
            {{- range $router.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: monitor, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
          resources: {{ toJson $router.resources }}
          securityContext: {{- include "crossdock.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: policy, mountPath: /etc/crossdock, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $router.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: policy, configMap: {name: {{ $name }}-policy}}
        - {name: secrets, secret: {secretName: {{ include "crossdock.secret" . | quote }}}}
        - {name: data, emptyDir: {sizeLimit: {{ $router.spoolSize | quote }}}}
        - {name: tmp, emptyDir: {}}
        {{- with $router.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
