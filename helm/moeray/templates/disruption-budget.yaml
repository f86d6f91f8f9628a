{{- if .Values.disruptionBudget.enabled }}
{{- range $role, $replicas := dict "head" 1 "router" .Values.routers.replicas "worker" .Values.workers.nodes }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "moeray.name" $ }}-{{ $role }}
  labels: {{- include "moeray.labels" $ | nindent 4 }}
spec:
  {{- /* Kubernetes takes no maxUnavailable for pods whose owner has no scale, and a RayCluster has none. */}}
  minAvailable: {{ sub $replicas $.Values.disruptionBudget.maxUnavailable | max 0 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "moeray.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}
