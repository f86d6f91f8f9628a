{{/* Refuses values that could never serve. values.schema.json has checked their types. */}}
{{- define "moeray.checks" -}}
{{- if not .Values.image -}}
  {{- fail "image is empty; build deploy/Dockerfile, push it to your registry, and --set image=REGISTRY/moeray:TAG" -}}
{{- end -}}
{{- if not .Values.model -}}
  {{- fail "model is empty; --set model= a Hub id or a folder" -}}
{{- end -}}

{{- $own := dict
  "api_key" "apiKey.secret, so that the key stays out of the manifests" "model" "model" "device" "workers.gpusPerNode"
  "gpus_per_rank" "workers.gpusPerNode" "tensor_parallel_size" "parallel.tensor" "data_parallel_size" "parallel.data"
  "pipeline_parallel_size" "parallel.pipeline" "enable_expert_parallel" "parallel.expert" "num_engines" "engines.min"
  "min_engines" "engines.min" "max_engines" "engines.max" "num_routers" "routers.replicas"
  "drain_seconds" "drainSeconds" "host" "service.type" "port" "service.port"
  "models" "model, and a release for each" "router_resources" "routers.nodeSelector"
  "supervisor_resources" "gcsFaultTolerance" "require_api_key" "apiKey.secret" -}}
{{- range $key, $_ := .Values.options -}}
  {{- with get $own $key }}{{ fail (printf "options.%s is not for the chart; use %s" $key .) }}{{ end -}}
{{- end -}}

{{- $workers := .Values.workers -}}
{{- $nodes := int $workers.nodes }}{{ $maxNodes := int ($workers.maxNodes | default $nodes) -}}
{{- $min := int .Values.engines.min }}{{ $max := int (.Values.engines.max | default $min) -}}
{{- if lt $max $min -}}
  {{- fail (printf "engines.max, %d, is below engines.min, %d; raise it, or leave it out" $max $min) -}}
{{- end -}}
{{- if lt $maxNodes $nodes -}}
  {{- fail (printf "workers.maxNodes, %d, is below workers.nodes, %d; raise it, or leave it out" $maxNodes $nodes) -}}
{{- end -}}
{{- if ne .Values.mode "rayservice" -}}
  {{- if gt $maxNodes $nodes -}}
    {{- fail "workers.maxNodes needs KubeRay to add the pods; use mode=rayservice, or leave it out" -}}
  {{- end -}}
  {{- if eq .Values.upgrade "blue-green" -}}
    {{- fail "upgrade=blue-green needs KubeRay to switch clusters; use mode=rayservice, or upgrade=recreate" -}}
  {{- end -}}
{{- end -}}

{{- with $gpus := int $workers.gpusPerNode -}}
  {{- $tensor := int $.Values.parallel.tensor -}}
  {{- if gt $tensor $gpus -}}
    {{- fail (printf "parallel.tensor is %d, but a tensor-parallel group is on one node and workers.gpusPerNode is %d; lower it, and span nodes with parallel.data or parallel.pipeline" $tensor $gpus) -}}
  {{- end -}}
  {{- $groupsPerEngine := mul $.Values.parallel.data $.Values.parallel.pipeline -}}
  {{- $groupsPerNode := div $gpus $tensor -}}
  {{- $growing := eq $.Values.mode "rayservice" | ternary "workers.maxNodes" "workers.nodes" -}}
  {{- range list (list "engines.min" $min "workers.nodes" $nodes) (list "engines.max" $max $growing $maxNodes) -}}
    {{- $groups := mul (index . 1) $groupsPerEngine -}}
    {{- $needed := div (add $groups $groupsPerNode -1) $groupsPerNode -}}
    {{- if gt $needed (index . 3) -}}
      {{- fail (printf "%s=%d needs %d GPUs in groups of %d, which takes %d nodes of %d GPUs, and there are %d; raise %s, or lower the sizes" (index . 0) (index . 1) (mul $groups $tensor) $tensor $needed $gpus (index . 3) (index . 2)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if and .Values.gcsFaultTolerance.password.secret (not .Values.gcsFaultTolerance.redisAddress) -}}
  {{- fail "gcsFaultTolerance has a password and no redisAddress; give one, or it stays off" -}}
{{- end -}}
{{- if and .Values.ingress.tlsSecret (not .Values.ingress.host) -}}
  {{- fail "ingress.tlsSecret needs ingress.host, the name on its certificate" -}}
{{- end -}}
{{- end }}
