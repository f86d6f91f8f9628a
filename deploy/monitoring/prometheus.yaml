# For a Prometheus on the head node of a Ray cluster:
#
#   prometheus --config.file deploy/monitoring/prometheus.yaml
#
# Ray keeps the list of its live nodes in the file below, so nodes that come and go need no edit here.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: moeray
    file_sd_configs: &ray_nodes
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
        refresh_interval: 15s  # it is a symlink, so Prometheus is not told when it changes
    relabel_configs:
      # The server's --port in place of Ray's own. A node with no router shows as down, which alerts nobody.
      - {source_labels: [__address__], regex: '(.+):\d+', target_label: __address__, replacement: "${1}:8000"}
      - {target_label: job, replacement: moeray}  # Ray's list calls every target "ray"
    # Each router knows the whole deployment. With this, one at a time reports it, so a sum counts nothing twice.
    params: {once: ["true"]}
    # And a series goes on unbroken when another router takes over.
    metric_relabel_configs:
      - {action: labeldrop, regex: instance}

  - job_name: ray  # the nodes' GPUs, memory and actors; they answer 401 without RAY_AUTH_SKIP_METRICS=1
    file_sd_configs: *ray_nodes
