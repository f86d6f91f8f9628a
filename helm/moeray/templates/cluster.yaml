{{- /*
A Ray cluster is named by a hash of all that is in it, so a change makes a new one and Helm deletes the old one. The new
pods wait for the GPUs that the old ones free, and no cluster ever mixes two versions. Changed in place, a RayService
would either need twice the GPUs or ignore the change.
*/ -}}
{{- include "moeray.checks" . -}}
{{- $template := print "moeray." .Values.mode -}}
{{- $hash := include $template (dict "root" . "hash" "" "cluster" "") | sha256sum | trunc 6 -}}
{{ include $template (dict "root" . "hash" $hash "cluster" (print (include "moeray.name" .) "-" $hash)) }}
