{{- define "moeray.statefulset" -}}
{{- $v := .root.Values -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .cluster }}
  labels: {{- include "moeray.labels" .root | nindent 4 }}
data:
  serve.yaml: | {{- include "moeray.serveConfig" .root | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .cluster }}
  labels: {{- include "moeray.labels" .root | nindent 4 }}
spec:
  {{- /* With an address of its own, which the other pods know still when the head is replaced, or the name is gone. */}}
  publishNotReadyAddresses: true
  selector: {{- include "moeray.podSelector" (merge (dict "role" "head") .) | nindent 4 }}
  ports: [{name: gcs-server, port: 6379}]
{{- range $role, $replicas := dict "head" 1 "router" $v.routers.replicas "worker" $v.workers.nodes }}
{{- $group := merge (dict "role" $role) $ }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.cluster }}-{{ $role }}
  labels: {{- include "moeray.labels" $.root | nindent 4 }}
spec:
  replicas: {{ int $replicas }}
  serviceName: {{ $.cluster }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "moeray.podSelector" $group | nindent 6 }}
  template: {{- include "moeray.pod" $group | nindent 4 }}
{{- end }}
{{- end }}

{{/* What KubeRay sets in the other mode. */}}
{{- define "moeray.statefulSetEnv" -}}
{{- $v := .root.Values -}}
{{- $token := dict "secret" ($v.rayToken.secret | default (print (include "moeray.name" .root) "-ray")) "key" "auth_token" -}}
- {name: RAY_ADDRESS, value: "{{ eq .role "head" | ternary "127.0.0.1" .cluster }}:6379"}
- {name: RAY_AUTH_MODE, value: token}
- {name: RAY_AUTH_TOKEN, valueFrom: {{ include "moeray.secretRef" $token }}}
{{- if and $v.gcsFaultTolerance.redisAddress (eq .role "head") }}
- {name: RAY_REDIS_ADDRESS, value: {{ quote $v.gcsFaultTolerance.redisAddress }}}
- {name: RAY_external_storage_namespace, value: "{{ .root.Release.Namespace }}.{{ .cluster }}"}
{{- if $v.gcsFaultTolerance.password.secret }}
- {name: REDIS_PASSWORD, valueFrom: {{ include "moeray.secretRef" $v.gcsFaultTolerance.password }}}
{{- end }}
{{- else if $v.gcsFaultTolerance.redisAddress }}
- {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
{{- end }}
{{- end }}
