apiVersion: v1
kind: Service
metadata:
  name: {{ include "moeray.name" . }}
  labels: {{- include "moeray.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "moeray.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports: [{name: http, port: {{ int .Values.service.port }}, targetPort: http}]
