{{- with .Values.monitoring }}
{{- $name := include "moeray.name" $ }}
{{- $labels := include "moeray.labels" $ | fromYaml }}
{{- if .podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "moeray.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    {{- /* Every router knows the whole server's figures. Asked `once`, one at a time gives them. */}}
    - port: http
      interval: 15s
      params: {once: ["true"]}
      relabelings:
        - {action: replace, targetLabel: job, replacement: "moeray/{{ $.Release.Namespace }}/{{ $.Release.Name }}"}
        {{- /* During an upgrade there are two clusters, whose counters must not share a series. */}}
        - {action: replace, targetLabel: moeray_cluster, sourceLabels: [__meta_kubernetes_pod_label_moeray_cluster]}
      metricRelabelings: [{action: labeldrop, regex: instance|pod|container}]
    - port: metrics
      relabelings: [{action: replace, targetLabel: job, replacement: "ray/{{ $.Release.Namespace }}/{{ $.Release.Name }}"}]
{{- end }}
{{- if .rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge dict $labels .labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge dict $labels .dashboardLabels | toYaml | nindent 4 }}
data:
  moeray.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
