global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [rules.yml]

# Dashboards and rules go by the labels job and role.
scrape_configs:
  - job_name: transom
    honor_labels: true # transom_workers_ready and transom_worker_role have a role of their own
    dns_sd_configs:
      - { names: [router], type: A, port: 8000, refresh_interval: 10s }
      - { names: [context], type: A, port: 8001, refresh_interval: 10s }
      - { names: [generation], type: A, port: 8002, refresh_interval: 10s }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: role }
