apiVersion: v1
kind: Pod
metadata:
  name: {{ include "moeray.name" . }}-test
  labels:
    {{- include "moeray.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "moeray.podSettings" (dict "root" . "own" .Values.routers) | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "moeray.containerSettings" . | nindent 6 }}
      command:
        - python
        - -c
        - | {{- .Files.Get "files/check.py" | trim | nindent 10 }}
        - http://{{ include "moeray.name" . }}:{{ int .Values.service.port }}
        - "{{ int .Values.startupSeconds }}"
      {{- if .Values.apiKey.secret }}
      env: [{name: MOERAY_API_KEY, valueFrom: {{ include "moeray.secretRef" .Values.apiKey }}}]
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {cpu: 500m, memory: 128Mi}
