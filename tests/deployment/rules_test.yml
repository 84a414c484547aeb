# For promtool. In each test, one fleet is healthy for 20 minutes and then goes wrong.
rule_files: [../../deploy/prometheus/rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'transom_requests_total{status="200"}', values: 0+100x40 }
      - { series: 'transom_requests_total{status="400"}', values: 0+50x40 }
      - { series: 'transom_requests_total{status="503"}', values: 0+1x20 25+5x19 }
      - { series: 'transom_workers_ready{role="generation"}', values: 1x20 0x19 }
      - { series: 'transom_workers_ready{role="context"}', values: 1x40 }
      - { series: 'transom_step_running_seconds{instance="a"}', values: 5x20 0+60x19 }
      - { series: 'up{job="transom", role="context", instance="b"}', values: 1x20 0x19 }
      - { series: 'up{job="transom", role="context", instance="loading"}', values: 0x25 1x14 }
      - { series: 'transom_kv_blocks{instance="a", window="full", state="active"}', values: 9x40 }
      - { series: 'transom_kv_blocks{instance="b", window="full", state="cached"}', values: 9x40 }
      - { series: 'transom_requests_running{instance="a"}', values: 1x20 0x19 }
      - { series: 'transom_requests_waiting{instance="a"}', values: 0x40 }
      - { series: 'transom_requests_running{instance="b"}', values: 0x40 }
      - { series: 'transom_requests_waiting{instance="b"}', values: 0x40 }
      - { series: 'transom_kv_transport_peers{instance="a", role="generation", transport="tcp"}', values: 0x20 1x19 }
      - { series: 'transom_kv_transport_peers{instance="a", role="generation", transport="cma"}', values: 1x40 }
      - { series: 'transom_kv_transport_peers{instance="c", role="context", transport="tcp"}', values: 1x40 }
      - { series: 'transom_worker_role{instance="c", role="generation"}', values: 0x20 1x19 }
      - { series: 'transom_kv_transport_peers{instance="d", role="generation", transport="tcp"}', values: 1x40 }
      - { series: 'transom_worker_role{instance="d", role="generation"}', values: 0x40 }
      - { series: 'transom_remote_prefill_failures_total{instance="a"}', values: 0x8 1x11 2+1x19 }
      - { series: 'transom_kv_store_reachable{instance="a"}', values: 1x8 0x1 1x9 0x19 }
      - { series: 'transom_kv_store_reachable{instance="b"}', values: 1x40 }
      - { series: 'transom_kv_store_entries_total{instance="b", operation="get", outcome="miss"}', values: 0+9x40 }
      - { series: 'transom_kv_store_entries_total{instance="b", operation="put", outcome="error"}', values: 0x20 1+1x19 }
      - { series: 'transom_quarantine_convictions_total{instance="r"}', values: 0x29 1x10 }
      - { series: 'transom_refusals_total{reason="limit_exceeded"}', values: 0+2x20 70+30x19 }
      - { series: 'transom_refusals_total{reason="queue_full"}', values: 0+1x40 }
      - { series: 'transom_longest_wait_seconds{instance="a"}', values: 9x20 30+60x19 }
      - { series: 'transom_time_to_first_token_seconds_bucket{le="5"}', values: 0+99x20 2060+80x19 }
      - { series: 'transom_time_to_first_token_seconds_bucket{le="10"}', values: 0+100x40 }
      - { series: 'transom_time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x40 }
      - { series: 'transom_inter_token_seconds_bucket{le="0.25"}', values: 0+99x20 2060+80x19 }
      - { series: 'transom_inter_token_seconds_bucket{le="0.5"}', values: 0+100x40 }
      - { series: 'transom_inter_token_seconds_bucket{le="+Inf"}', values: 0+100x40 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples:
          - { labels: '{alertname="TransomErrors"}', value: 1 }
          - { labels: '{alertname="TransomUnavailable"}', value: 1 }
          - { labels: '{alertname="TransomWorkerStalled"}', value: 2 }
          - { labels: '{alertname="TransomBlocksLeak"}', value: 1 }
          - { labels: '{alertname="TransomSlowTransport"}', value: 2 }
          - { labels: '{alertname="TransomTransfersFail"}', value: 1 }
          - { labels: '{alertname="TransomStoreFails"}', value: 2 }
          - { labels: '{alertname="TransomRequestKillsWorkers"}', value: 1 }
          - { labels: '{alertname="TransomRefusals"}', value: 1 }
          - { labels: '{alertname="TransomLongWait"}', value: 1 }
          - { labels: '{alertname="TransomSlowFirstToken"}', value: 1 }
          - { labels: '{alertname="TransomSlowTokens"}', value: 1 }
