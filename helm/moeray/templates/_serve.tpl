{{/* The file for `serve deploy`. Routers open the port themselves, as Serve's proxy is too slow for a GPU's tokens. */}}
{{- define "moeray.serveConfig" -}}
{{- $v := .Values -}}

{{- $model := dict
  "model" $v.model "device" (gt (int $v.workers.gpusPerNode) 0 | ternary "cuda" "cpu")
  "tensor_parallel_size" $v.parallel.tensor "data_parallel_size" $v.parallel.data
  "pipeline_parallel_size" $v.parallel.pipeline "enable_expert_parallel" $v.parallel.expert
  "min_engines" $v.engines.min "max_engines" ($v.engines.max | default $v.engines.min) -}}
{{- $args := dict
  "host" "0.0.0.0" "port" 8000 "num_routers" $v.routers.replicas "router_resources" (dict "router" 1)
  "drain_seconds" $v.drainSeconds "require_api_key" (ne $v.apiKey.secret "") "models" (list $model) -}}
{{- /* The engines end with their supervisor, so it is kept off a head that may be replaced. */ -}}
{{- if $v.gcsFaultTolerance.redisAddress }}{{ $_ := set $args "supervisor_resources" (dict "worker" 0.001) }}{{ end -}}

{{- /* At the top, a model's option is the default of every model, so `options` needs no sorting. */ -}}
{{- $application := dict "name" "moeray" "route_prefix" nil "import_path" "moeray:build_app" "args" (merge $args $v.options) -}}
{{- toYaml (dict "proxy_location" "Disabled" "applications" (list $application)) -}}
{{- end }}
