{{- $policy := include "crossdock.policy" . | fromJson }}
{{- range $name, $pool := include "crossdock.pools" . | fromJson }}
{{- $selector := include "crossdock.selector" (list $ $pool.component) }}
{{- $ours := eq $pool.engine "crossdock" }}
{{- $shutdown := include "crossdock.shutdown" $pool | fromJson }}
{{- $chip := get (dict "gpu" "nvidia.com/gpu" "tpu" "google.com/tpu") $pool.accelerator }}
{{- $resources := $pool.resources }}
{{- $tolerations := $pool.tolerations }}
{{- if $chip }}
{{- $resources = mergeOverwrite (dict "limits" (dict $chip $pool.chips)) $resources }}
{{- $tolerations = append $tolerations (dict "key" $chip "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- if and $pool.cacheSize (not $pool.cacheClaim) }}
{{- $resources = mergeOverwrite (dict "requests" (dict "ephemeral-storage" $pool.cacheSize)) $resources }}
{{- end }}
{{- $nodeSelector := $pool.nodeSelector }}
{{- with $pool.spot }}
{{- $nodes := get (include "crossdock.spotNodes" . | fromYaml) . }}
{{- $nodeSelector = mergeOverwrite (dict $nodes.label $nodes.value) $nodeSelector }}
{{- $tolerations = append $tolerations (dict "key" $nodes.label "operator" "Equal" "value" $nodes.value "effect" "NoSchedule") }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $pool.service }}
  labels: {{- $selector | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
  ports: [{name: http, port: 8000}]
---
{{ include "crossdock.disruptionBudget" (list $ $pool.component) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $pool.service }}
  labels: {{- $selector | nindent 4 }}
spec:
  {{- /* Helm would put back any count given here, and would reset one that it gave only at the install. */}}
  {{- if not (or $pool.scaledBy (get $policy.pools $name).scale) }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  {{- /* By default a rollout counts as failed after ten minutes. */}}
  progressDeadlineSeconds: {{ add $pool.startupSeconds 600 }}
  strategy:
    {{- /* There may be no spare chip for an extra pod. */}}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ $shutdown.grace }}
      {{- if $ours }}
      securityContext: {{- include "crossdock.podSecurity" $ | nindent 8 }}
      {{- end }}
      imagePullSecrets: {{ toJson $.Values.images.pullSecrets }}
      nodeSelector: {{ toJson $nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      containers:
        - name: engine
          {{- if $ours }}
          {{- $target := get (dict "gpu" "worker-cuda" "tpu" "worker-tpu" "cpu" "worker-cpu") $pool.accelerator }}
          image: {{ $pool.image | default (include "crossdock.image" (list $ $target)) | quote }}
          securityContext: {{- include "crossdock.containerSecurity" $ | nindent 12 }}
          args:
            - {{ printf "--model=%s" $pool.model | quote }}
            - --max-batch={{ int $pool.maxConcurrency }}
          {{- else }}
          image: {{ $pool.image | quote }}
          securityContext: {allowPrivilegeEscalation: false}
          lifecycle:
            preStop: {exec: {command: [sleep, {{ quote $shutdown.sleep }}]}}
          command: [vllm, serve]
          args:
            - {{ $pool.model | quote }}
            - --port=8000
            - --max-num-seqs={{ int $pool.maxConcurrency }}
            {{- /* A TPU7x chip is two devices. */}}
            {{- $halved := eq (get $pool.nodeSelector "cloud.google.com/gke-tpu-accelerator") "tpu7x" }}
            - --tensor-parallel-size={{ mul $pool.chips (ternary 2 1 $halved) }}
            - --scheduling-policy=priority
            {{- with $shutdown.timeout }}
            - --shutdown-timeout={{ . }}
            {{- end }}
          {{- end }}
            {{- range $pool.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: XDG_CACHE_HOME, value: /data/cache}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "crossdock.secret" $ | quote }}, key: HF_TOKEN, optional: true}
            {{- range $pool.env }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div (int $pool.startupSeconds) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- with $pool.cacheClaim }}
        - {name: data, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: data, emptyDir: {}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
{{- end }}
