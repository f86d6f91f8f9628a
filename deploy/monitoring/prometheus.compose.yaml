# For deploy/compose.yaml, where the server is one container with one address.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: moeray
    static_configs:
      - targets: ["moeray:8000"]
