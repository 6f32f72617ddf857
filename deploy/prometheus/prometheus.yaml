# For hosts with fixed addresses. In Kubernetes, the pods have prometheus.io annotations instead.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: kvferry-master
    static_configs:
      - targets: ["127.0.0.1:9003"]
  - job_name: kvferry-node
    static_configs:
      - targets: ["127.0.0.1:9300"]
  # Servers that have KVFERRY_METRICS=9400. Each of their processes takes the next free port.
  - job_name: kvferry-engine
    static_configs:
      - targets: ["127.0.0.1:9400"]
