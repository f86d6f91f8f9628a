# A server, Prometheus and Grafana on one machine with NVIDIA GPUs; docs/monitoring.md has the settings.
#
#   docker compose -f deploy/compose.yaml up --build
name: moeray

services:
  moeray:
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: serve ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct} --host 0.0.0.0 ${MOERAY_FLAGS:-}
    environment: [HF_TOKEN, MOERAY_API_KEY]
    ports: ["${MOERAY_HOST:-127.0.0.1}:8000:8000"]
    volumes: ["cache:/cache"]
    gpus: all
    shm_size: 8gb
    init: true
    stop_grace_period: 140s  # --drain-seconds, and time to clean up
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 30m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.compose.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      MOERAY_DASHBOARD: /etc/grafana/moeray
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/moeray/dashboard.json
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # to look, not to edit
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./monitoring/grafana:/etc/grafana/provisioning:ro
      - ./monitoring/dashboard.json:/etc/grafana/moeray/dashboard.json:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
  grafana:
