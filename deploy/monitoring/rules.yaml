# docs/monitoring.md says what to do about each alert.
#
# Each router reports the whole deployment. So these rules take the max over routers, never the sum, and are right
# however many routers are scraped. A deployment is one job. Its name starts with "moeray", which tells its vllm:
# series from those of a vLLM in the same Prometheus.
groups:
  - name: moeray-recording
    rules:
      - record: model:moeray_prompt_tokens:rate5m
        expr: max by (namespace, job, model_name) (rate(vllm:prompt_tokens_total{job=~"moeray.*"}[5m]))
      - record: model:moeray_generation_tokens:rate5m
        expr: max by (namespace, job, model_name) (rate(vllm:generation_tokens_total{job=~"moeray.*"}[5m]))
      - record: model:moeray_requests_done:rate5m
        expr: max by (namespace, job, model_name) (rate(vllm:e2e_request_latency_seconds_count{job=~"moeray.*"}[5m]))
      - record: model_kind:moeray_request_errors:rate5m
        expr: max by (namespace, job, model_name, kind) (rate(moeray:request_errors_total[5m]))
      - record: model:moeray_requests_failed:rate5m
        expr: sum without (kind) (model_kind:moeray_request_errors:rate5m{kind=~"failed|5.."})
      - record: model:moeray_first_token_seconds:p95_5m
        expr: |
          histogram_quantile(0.95, max by (namespace, job, model_name, le) (
            rate(vllm:time_to_first_token_seconds_bucket{job=~"moeray.*"}[5m])))
      - record: model:moeray_inter_token_seconds:p95_5m
        expr: |
          histogram_quantile(0.95, max by (namespace, job, model_name, le) (
            rate(vllm:inter_token_latency_seconds_bucket{job=~"moeray.*"}[5m])))
      - record: rank:moeray_expert_tokens:rate5m
        expr: max by (namespace, job, model_name, engine, rank) (rate(moeray:expert_tokens_total[5m]))
      - record: engine:moeray_expert_imbalance:ratio5m
        expr: |
          max without (rank) (rank:moeray_expert_tokens:rate5m)
            / (avg without (rank) (rank:moeray_expert_tokens:rate5m) > 0)

  - name: moeray-alerts
    rules:
      - alert: MoerayUnreachable
        # Looks back, as a target whose pod is gone has no `up` at all.
        expr: |
          group by (namespace, job) (max_over_time(up{job=~"moeray.*"}[1h]))
            unless group by (namespace, job) (up{job=~"moeray.*"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.job }} answers."
      - alert: MoerayNotReady
        expr: max by (namespace, job, model_name) (moeray:ready) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "No engine of {{ $labels.model_name }} can generate."
      - alert: MoerayRequestsFailing
        expr: |
          model:moeray_requests_failed:rate5m
            / (model:moeray_requests_failed:rate5m + model:moeray_requests_done:rate5m) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail."
      - alert: MoerayEngineDown
        # Longer than a large model takes to load.
        expr: max by (namespace, job, model_name, engine) (moeray:engine_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Engine {{ $labels.engine }} of {{ $labels.model_name }} has not been ready for 30 minutes."
      - alert: MoerayEnginesCrashing
        # Three or more; increase() extrapolates two to a little over 2.
        expr: max by (namespace, job, model_name) (increase(moeray:recoveries_total[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Engines of {{ $labels.model_name }} were restarted three times or more in an hour."
      - alert: MoerayQueueFull
        expr: max without (kind) (model_kind:moeray_request_errors:rate5m{kind="429"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} turns requests away, as its queue is full."
      - alert: MoerayBacklog
        expr: max by (namespace, job, model_name) (vllm:num_requests_waiting{job=~"moeray.*"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model_name }} has not been empty for 15 minutes."
      - alert: MoeraySlowFirstToken
        expr: model:moeray_first_token_seconds:p95_5m > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 to {{ $labels.model_name }} waits over 5 s for its first token."
      - alert: MoeraySlowTokens
        expr: model:moeray_inter_token_seconds:p95_5m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One token in 20 from {{ $labels.model_name }} takes over 0.2 s."
      - alert: MoerayKvCacheFull
        expr: max by (namespace, job, model_name) (rate(vllm:num_preemptions_total{job=~"moeray.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps preempting sequences for want of KV pages."
      - alert: MoerayExpertImbalance
        expr: engine:moeray_expert_imbalance:ratio5m > 1.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "A rank of engine {{ $labels.engine }} of {{ $labels.model_name }} has over 1.5 times the mean expert load."
      - alert: MoerayTotalsMissing
        expr: |
          group by (namespace, job, model_name) (moeray:ready)
            unless group by (namespace, job, model_name) (moeray:routers)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The routers of {{ $labels.model_name }} cannot reach its supervisor."
