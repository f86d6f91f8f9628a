{{- define "moeray.rayservice" -}}
{{- $v := .root.Values -}}
{{- $blueGreen := eq $v.upgrade "blue-green" -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ $blueGreen | ternary (include "moeray.name" .root) .cluster }}
  labels: {{- include "moeray.labels" .root | nindent 4 }}
spec:
  upgradeStrategy: {type: {{ $blueGreen | ternary "NewCluster" "None" }}}
  excludeHeadPodFromServeSvc: true
  serveService:
    spec:
      ports: [{name: serve, port: 8000, targetPort: http}]
  serveConfigV2: | {{- include "moeray.serveConfig" .root | nindent 4 }}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      {{- with $v.rayToken.secret }}
      secretName: {{ quote . }}
      {{- end }}
    {{- with $v.gcsFaultTolerance.redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote . }}
      {{- if $v.gcsFaultTolerance.password.secret }}
      redisPassword: {valueFrom: {{ include "moeray.secretRef" $v.gcsFaultTolerance.password }}}
      {{- end }}
    {{- end }}
    {{- if include "moeray.addsNodes" .root }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      imagePullPolicy: {{ $v.imagePullPolicy }}
      securityContext: {{- toYaml $v.securityContext | nindent 8 }}
      volumeMounts: [{name: tmp, mountPath: /tmp}]
    {{- end }}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} {{- /* for the autoscaler to read; the command is the template's */}}
      template: {{- include "moeray.pod" (merge (dict "role" "head") .) | nindent 8 }}
    workerGroupSpecs:
      - groupName: router
        replicas: {{ int $v.routers.replicas }}
        minReplicas: {{ int $v.routers.replicas }}
        maxReplicas: {{ int $v.routers.replicas }}
        rayStartParams: {num-cpus: "0"}
        template: {{- include "moeray.pod" (merge (dict "role" "router") .) | nindent 10 }}
      - groupName: worker
        replicas: {{ int $v.workers.nodes }}
        minReplicas: {{ int $v.workers.nodes }}
        maxReplicas: {{ int ($v.workers.maxNodes | default $v.workers.nodes) }}
        rayStartParams: {num-gpus: "{{ int $v.workers.gpusPerNode }}"}
        template: {{- include "moeray.pod" (merge (dict "role" "worker") .) | nindent 10 }}
{{- end }}
