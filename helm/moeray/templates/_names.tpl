{{/* A DNS label that leaves room for a cluster's hash and a role in the 52 characters of a StatefulSet's name. */}}
{{- define "moeray.name" -}}
{{- $name := hasPrefix "moeray" .Release.Name | ternary .Release.Name (print "moeray-" .Release.Name) | replace "." "-" -}}
{{- gt (len $name) 38 | ternary (print (trunc 32 $name) (sha256sum $name | trunc 6)) $name -}}
{{- end }}

{{/* Not app.kubernetes.io/name: KubeRay's own Services select by the value that it gives that label. */}}
{{- define "moeray.selector" -}}
app.kubernetes.io/part-of: moeray
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "moeray.labels" -}}
{{ include "moeray.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "moeray.secretRef" -}}
{secretKeyRef: {name: {{ quote .secret }}, key: {{ quote .key }}}}
{{- end }}
