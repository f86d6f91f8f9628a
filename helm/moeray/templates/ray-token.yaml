{{- if and (eq .Values.mode "statefulset") (not .Values.rayToken.secret) }}
{{- $name := print (include "moeray.name" .) "-ray" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "moeray.labels" . | nindent 4 }}
data:
  {{- /* Kept through upgrades, or a pod that restarted could not join the others. */}}
  auth_token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "auth_token" (randAlphaNum 64 | b64enc) }}
{{- end }}
