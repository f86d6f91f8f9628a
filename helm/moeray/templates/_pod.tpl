{{/* The pod template of a `role` (head, router or worker) in the cluster whose hash is `hash`. */}}
{{- define "moeray.pod" -}}
{{- $v := .root.Values -}}
{{- $own := get (dict "head" $v.head "router" $v.routers "worker" $v.workers) .role -}}
metadata:
  labels: {{- include "moeray.podSelector" . | nindent 4 }}
  {{- with $own.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "moeray.podSettings" (dict "root" .root "own" $own) | nindent 2 }}
  automountServiceAccountToken: {{ and (eq .role "head") (ne (include "moeray.addsNodes" .root) "") }}
  terminationGracePeriodSeconds: {{ add $v.drainSeconds 45 }}
  {{- with $own.affinity }}
  affinity: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- if eq .role "router" }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "moeray.podSelector" . | nindent 10 }}
  {{- end }}
  containers:
    - name: ray
      {{- include "moeray.containerSettings" .root | nindent 6 }}
      command:
        - bash
        - -c
        - | {{- include "moeray.start" . | nindent 10 }}
      lifecycle:
        preStop:
          exec:
            command:
              - bash
              - -c
              - | {{- include "moeray.drain" . | nindent 16 }}
      env: {{- include "moeray.env" . | nindent 8 }}
      resources: {{- eq .role "worker" | ternary (include "moeray.workerResources" .root) (toYaml $own.resources) | nindent 8 }}
      ports:
        - {name: metrics, containerPort: 8080}
        {{- if eq .role "head" }}
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        {{- else if eq .role "router" }}
        - {name: http, containerPort: 8000}
        {{- end }}
      {{- /* Only a router's readiness waits for the model, so no load or recovery gets a pod killed. */}}
      {{- $ray := "{path: /api/healthz, port: 52365}" }}
      startupProbe: {httpGet: {{ $ray }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: {{ div $v.startupSeconds 5 }}}
      livenessProbe: {httpGet: {{ $ray }}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 6}
      {{- if eq .role "router" }}
      readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 2}
      {{- else }}
      readinessProbe: {httpGet: {{ $ray }}, periodSeconds: 20, timeoutSeconds: 15, failureThreshold: 3}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
        - {name: models, mountPath: /cache/huggingface}
        {{- if eq .role "worker" }}
        - {name: kernels, mountPath: /cache/kernels}
        {{- else if and (eq .role "head") (eq $v.mode "statefulset") }}
        - {name: serve, mountPath: /etc/moeray}
        {{- end }}
        {{- with $v.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $own.sharedMemory | default "1Gi" }}}}
    {{- $empty := dict "emptyDir" dict }}
    - {{ merge (dict "name" "models") ($v.modelCache | default $empty) | toJson }}
    {{- if eq .role "worker" }}
    - {{ merge (dict "name" "kernels") ($v.kernelCache | default $empty) | toJson }}
    {{- else if and (eq .role "head") (eq $v.mode "statefulset") }}
    - {name: serve, configMap: {name: {{ .cluster }}}}
    {{- end }}
    {{- with $v.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "moeray.podSelector" -}}
{{ include "moeray.selector" .root }}
app.kubernetes.io/component: {{ .role }}
moeray/cluster: {{ quote .hash }}
{{- end }}

{{/* What the test's pod shares with the others. */}}
{{- define "moeray.podSettings" -}}
enableServiceLinks: false
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- $settings := merge (pick .own "nodeSelector" "tolerations") (pick .root.Values "imagePullSecrets" "serviceAccountName" "priorityClassName") }}
{{- range $key, $value := $settings }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "moeray.containerSettings" -}}
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- end }}

{{- define "moeray.workerResources" -}}
{{- $workers := .Values.workers -}}
{{- $devices := deepCopy $workers.rdma -}}
{{- with $workers.gpusPerNode }}{{ $_ := set $devices $workers.gpuResource . }}{{ end -}}
{{- merge (dict "limits" $devices) (deepCopy $workers.resources) | toYaml -}}
{{- end }}

{{- define "moeray.env" -}}
{{- $v := .root.Values -}}
{{- /* Ray's own chatter would bury the server's lines in `kubectl logs`. */ -}}
- {name: RAY_BACKEND_LOG_LEVEL, value: warning}
- {name: RAY_LOGGER_LEVEL, value: warning}
{{- /* The preStop hook has drained, and Ray would only hold the GPUs for another 30 s. */}}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
{{- /* Or Prometheus would need the token, which lets its holder run code. */}}
- {name: RAY_AUTH_SKIP_METRICS, value: "1"}
{{- if eq .role "worker" }}
- {name: CPUS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
{{- end }}
{{- if and (eq .role "router") $v.apiKey.secret }}
- {name: MOERAY_API_KEY, valueFrom: {{ include "moeray.secretRef" $v.apiKey }}}
{{- end }}
{{- if $v.hubToken.secret }}
- {name: HF_TOKEN, valueFrom: {{ include "moeray.secretRef" $v.hubToken }}}
{{- end }}
{{- if eq $v.mode "statefulset" }}{{ include "moeray.statefulSetEnv" . | nindent 0 }}{{ end }}
{{- with $v.env }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}
