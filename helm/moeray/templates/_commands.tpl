{{/*
What a pod runs, in both modes: KubeRay leaves a command alone if it holds `ray start`. No value but a number goes into
these scripts; text reaches them through the environment.
*/}}
{{- define "moeray.start" -}}
{{- $v := .root.Values -}}
ulimit -n 65536 2>/dev/null
{{- if ne .role "head" }}
until ray health-check --address "$RAY_ADDRESS" 2>/dev/null; do echo "Waiting for $RAY_ADDRESS"; sleep 2; done
{{- else if eq $v.mode "statefulset" }}
(until serve deploy /etc/moeray/serve.yaml >/tmp/deploy.log 2>&1; do tail -n 1 /tmp/deploy.log; sleep 2; done) &
{{- end }}
exec ray start --block --no-redirect-output --log-color=false --object-store-memory=200000000 --metrics-export-port=8080 \
{{- if eq .role "head" }}
  --head --port=6379 --num-cpus=0 --num-gpus=0
  {{- if eq $v.mode "rayservice" }} --dashboard-host=0.0.0.0{{ end }}
  {{- if include "moeray.addsNodes" .root }} --no-monitor{{ end }}
  {{- if $v.gcsFaultTolerance.password.secret }} --redis-password="$REDIS_PASSWORD"{{ end }}
{{- else if eq .role "router" }}
  --address="$RAY_ADDRESS" --num-cpus=0 --num-gpus=0 --resources='{"router": 1}'
{{- else }}
  --address="$RAY_ADDRESS" --num-cpus="$CPUS" --num-gpus={{ int $v.workers.gpusPerNode }} --resources='{"worker": 1}'
{{- end }}
{{- end }}

{{/*
Runs before SIGTERM, which ends Ray. The first seconds are for load balancers to stop sending. A head that
takes the cluster with it drains every router. One that does not only waits, for the other pods may need it to drain.
When a cluster is deleted, the head's Service goes first, and a pod that cannot reach the head then only waits too.
*/}}
{{- define "moeray.drain" -}}
{{- $v := .root.Values -}}
sleep 5
{{ if and (eq .role "head") $v.gcsFaultTolerance.redisAddress -}}
sleep {{ int $v.drainSeconds }}
{{- else -}}
moeray drain --seconds {{ int $v.drainSeconds }} {{ if eq .role "head" }}--all{{ else }}|| sleep {{ int $v.drainSeconds }}{{ end }}
{{- end }}
{{- end }}

{{- define "moeray.addsNodes" -}}
{{- if gt (int .Values.workers.maxNodes) (int .Values.workers.nodes) }}true{{ end -}}
{{- end }}
