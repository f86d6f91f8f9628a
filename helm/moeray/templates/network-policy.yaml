{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "moeray.name" $ }}
  labels: {{- include "moeray.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "moeray.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Ray, the ranks and NCCL choose their ports. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "moeray.selector" $ | nindent 14 }}
    - ports: [{port: 8000}]
      {{- with .httpFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* The routers' metrics are on the HTTP port, which an empty metricsFrom must not open to everybody. */}}
    - ports: [{port: 8080}{{ if .metricsFrom }}, {port: 8000}{{ end }}]
      {{- with .metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if eq $.Values.mode "rayservice" }}
    - ports: [{port: 8265}]
      {{- with .operatorFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
