# promtool test rules rules.test.yaml
#
# In each test the job moeray-ill has the trouble, and moeray-well comes close to it and must stay silent.
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: two routers that report the same totals count once, and a vLLM does not count
    interval: 1m
    input_series:
      - {series: 'vllm:generation_tokens_total{job="moeray", model_name="m", instance="a"}', values: 0+600x10}
      - {series: 'vllm:generation_tokens_total{job="moeray", model_name="m", instance="b"}', values: 0+600x10}
      - {series: 'vllm:prompt_tokens_total{job="moeray", model_name="m", instance="a"}', values: 0+6000x10}
      - {series: 'vllm:prompt_tokens_total{job="moeray", model_name="m", instance="b"}', values: 0+6000x10}
      - {series: 'vllm:prompt_tokens_total{job="vllm", model_name="m"}', values: 0+6000x10}
    promql_expr_test:
      - expr: model:moeray_generation_tokens:rate5m + model:moeray_prompt_tokens:rate5m
        eval_time: 10m
        exp_samples: [{labels: '{job="moeray", model_name="m"}', value: 110}]
      - expr: count(model:moeray_prompt_tokens:rate5m)
        eval_time: 10m
        exp_samples: [{labels: "{}", value: 1}]

  - name: every router fails or is gone, against one of two
    interval: 1m
    input_series:
      - {series: 'up{job="moeray-ill", instance="a"}', values: 1 0x10}
      - {series: 'up{job="moeray-gone", instance="a"}', values: 1 stale}
      - {series: 'up{job="moeray-well", instance="a"}', values: 1 0x10}
      - {series: 'up{job="moeray-well", instance="b"}', values: 1x10}
      - {series: 'up{job="ray", instance="a"}', values: 0x10}
    alert_rule_test:
      - {alertname: MoerayUnreachable, eval_time: 3m}
      - alertname: MoerayUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: moeray-ill}
            exp_annotations: {summary: No router of moeray-ill answers.}
          - exp_labels: {severity: critical, job: moeray-gone}
            exp_annotations: {summary: No router of moeray-gone answers.}

  - name: no engine comes back, against a short restart
    interval: 1m
    input_series:
      - {series: 'moeray:ready{job="moeray-ill", model_name="m"}', values: 1 0x10}
      - {series: 'moeray:ready{job="moeray-well", model_name="m"}', values: 1 1 1 0 0 0 1x10}
    alert_rule_test:
      - {alertname: MoerayNotReady, eval_time: 3m}
      - alertname: MoerayNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: moeray-ill, model_name: m}
            exp_annotations: {summary: No engine of m can generate.}

  - name: a tenth of requests fail, against one in a hundred and many that are the clients' fault
    interval: 1m
    input_series:
      - {series: 'vllm:e2e_request_latency_seconds_count{job="moeray-ill", model_name="m"}', values: 0+90x20}
      - {series: 'moeray:request_errors_total{job="moeray-ill", model_name="m", kind="failed"}', values: 0+4x20}
      - {series: 'moeray:request_errors_total{job="moeray-ill", model_name="m", kind="503"}', values: 0+6x20}
      - {series: 'vllm:e2e_request_latency_seconds_count{job="moeray-well", model_name="m"}', values: 0+99x20}
      - {series: 'moeray:request_errors_total{job="moeray-well", model_name="m", kind="failed"}', values: 0+1x20}
      - {series: 'moeray:request_errors_total{job="moeray-well", model_name="m", kind="400"}', values: 0+99x20}
      - {series: 'moeray:request_errors_total{job="moeray-well", model_name="m", kind="cancelled"}', values: 0+99x20}
    alert_rule_test:
      - {alertname: MoerayRequestsFailing, eval_time: 4m}
      - alertname: MoerayRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: moeray-ill, model_name: m}
            exp_annotations: {summary: 10% of the requests to m fail.}

  - name: one engine of two stays down, against a long load
    interval: 1m
    input_series:
      - {series: 'moeray:engine_ready{job="moeray-ill", model_name="m", engine="0"}', values: 1x40}
      - {series: 'moeray:engine_ready{job="moeray-ill", model_name="m", engine="1"}', values: 0x40}
      - {series: 'moeray:engine_ready{job="moeray-well", model_name="m", engine="0"}', values: 1x10 0x25}
    alert_rule_test:
      - {alertname: MoerayEngineDown, eval_time: 25m}
      - alertname: MoerayEngineDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m, engine: "1"}
            exp_annotations: {summary: Engine 1 of m has not been ready for 30 minutes.}

  - name: three restarts, against two that two routers report
    interval: 1m
    input_series:
      - {series: 'moeray:recoveries_total{job="moeray-ill", model_name="m"}', values: 0x9 1x9 2x9 3x99}
      - {series: 'moeray:recoveries_total{job="moeray-well", model_name="m", instance="a"}', values: 0x9 1x9 2x99}
      - {series: 'moeray:recoveries_total{job="moeray-well", model_name="m", instance="b"}', values: 0x9 1x9 2x99}
    alert_rule_test:
      - {alertname: MoerayEnginesCrashing, eval_time: 25m}
      - alertname: MoerayEnginesCrashing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: Engines of m were restarted three times or more in an hour.}
      - {alertname: MoerayEnginesCrashing, eval_time: 90m}

  - name: steady 429s, against one burst
    interval: 1m
    input_series:
      - {series: 'moeray:request_errors_total{job="moeray-ill", model_name="m", kind="429"}', values: 0+1x20}
      - {series: 'moeray:request_errors_total{job="moeray-well", model_name="m", kind="429"}', values: 0x11 500x9}
      - {series: 'moeray:request_errors_total{job="moeray-well", model_name="m", kind="400"}', values: 0+9x20}
    alert_rule_test:
      - {alertname: MoerayQueueFull, eval_time: 9m}
      - alertname: MoerayQueueFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: "m turns requests away, as its queue is full."}

  - name: a queue that never empties, against one that does
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_waiting{job="moeray-ill", model_name="m"}', values: 3x20}
      - {series: 'vllm:num_requests_waiting{job="moeray-well", model_name="m"}', values: 90x9 0 90x9}
    alert_rule_test:
      - {alertname: MoerayBacklog, eval_time: 14m}
      - alertname: MoerayBacklog
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: The queue of m has not been empty for 15 minutes.}

  - name: a tenth of first tokens are slow, against one in a hundred
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-ill", model_name="m", le="5.0"}', values: 0+90x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-ill", model_name="m", le="7.5"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-ill", model_name="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-well", model_name="m", le="5.0"}', values: 0+99x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-well", model_name="m", le="7.5"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="moeray-well", model_name="m", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: MoeraySlowFirstToken, eval_time: 9m}
      - alertname: MoeraySlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: One request in 20 to m waits over 5 s for its first token.}

  - name: a tenth of tokens are slow, against one in a hundred
    interval: 1m
    input_series:
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-ill", model_name="m", le="0.2"}', values: 0+90x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-ill", model_name="m", le="0.3"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-ill", model_name="m", le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-well", model_name="m", le="0.2"}', values: 0+99x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-well", model_name="m", le="0.3"}', values: 0+100x20}
      - {series: 'vllm:inter_token_latency_seconds_bucket{job="moeray-well", model_name="m", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: MoeraySlowTokens, eval_time: 9m}
      - alertname: MoeraySlowTokens
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: One token in 20 from m takes over 0.2 s.}

  - name: ten preemptions a minute, against five that two routers report
    interval: 1m
    input_series:
      - {series: 'vllm:num_preemptions_total{job="moeray-ill", model_name="m"}', values: 0+10x20}
      - {series: 'vllm:num_preemptions_total{job="moeray-well", model_name="m", instance="a"}', values: 0+5x20}
      - {series: 'vllm:num_preemptions_total{job="moeray-well", model_name="m", instance="b"}', values: 0+5x20}
    alert_rule_test:
      - {alertname: MoerayKvCacheFull, eval_time: 9m}
      - alertname: MoerayKvCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: m keeps preempting sequences for want of KV pages.}

  - name: one rank does four fifths, against three fifths, and an idle engine
    interval: 1m
    input_series:
      - {series: 'moeray:expert_tokens_total{job="moeray-ill", model_name="m", engine="0", rank="0"}', values: 0+800x40}
      - {series: 'moeray:expert_tokens_total{job="moeray-ill", model_name="m", engine="0", rank="1"}', values: 0+200x40}
      - {series: 'moeray:expert_tokens_total{job="moeray-well", model_name="m", engine="0", rank="0"}', values: 0+600x40}
      - {series: 'moeray:expert_tokens_total{job="moeray-well", model_name="m", engine="0", rank="1"}', values: 0+400x40}
      - {series: 'moeray:expert_tokens_total{job="moeray-well", model_name="m", engine="1", rank="0"}', values: 0x40}
    alert_rule_test:
      - {alertname: MoerayExpertImbalance, eval_time: 25m}
      - alertname: MoerayExpertImbalance
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: info, job: moeray-ill, model_name: m, engine: "0"}
            exp_annotations: {summary: A rank of engine 0 of m has over 1.5 times the mean expert load.}

  - name: gauges with no totals, against one router of two that is cut off
    interval: 1m
    input_series:
      - {series: 'moeray:ready{job="moeray-ill", model_name="m"}', values: 1x10}
      - {series: 'moeray:routers{job="moeray-ill", model_name="m"}', values: 2 stale}
      - {series: 'moeray:ready{job="moeray-well", model_name="m", instance="a"}', values: 1x10}
      - {series: 'moeray:ready{job="moeray-well", model_name="m", instance="b"}', values: 1x10}
      - {series: 'moeray:routers{job="moeray-well", model_name="m", instance="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: MoerayTotalsMissing, eval_time: 4m}
      - alertname: MoerayTotalsMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: moeray-ill, model_name: m}
            exp_annotations: {summary: The routers of m cannot reach its supervisor.}
