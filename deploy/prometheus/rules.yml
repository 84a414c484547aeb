groups:
  - name: transom
    rules:
      - alert: TransomErrors
        expr: sum(rate(transom_requests_total{status=~"5.."}[5m])) / sum(rate(transom_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "Over 1% of requests fail. See the router's /cluster_info." }
      - alert: TransomUnavailable
        expr: absent(transom_workers_ready{role="generation"} > 0)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "No router has a ready generation worker." }
      - alert: TransomWorkerStalled
        # A worker that has not been up yet is loading.
        expr: >-
          transom_step_running_seconds > 60
          or (up{job="transom", role!="router"} == 0 and max_over_time(up[1d]) == 1)
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} is stuck in a step or has stopped answering. See its log." }
      - alert: TransomBlocksLeak
        expr: >-
          sum without (window, state) (transom_kv_blocks{state="active"}) > 0
          and transom_requests_running + transom_requests_waiting == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} holds blocks and has no request." }
      - alert: TransomSlowTransport
        # A worker may have left the role that it is scraped under. One of the first release cannot, and does not say.
        expr: >-
          transom_kv_transport_peers{transport="tcp"} > 0 and on (instance) (
            transom_worker_role{role="generation"} == 1
            or transom_kv_transport_peers{role="generation"} unless on (instance) transom_worker_role
          )
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "KV reaches {{ $labels.instance }} over TCP. Run transom doctor." }
      - alert: TransomTransfersFail
        expr: rate(transom_remote_prefill_failures_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Context workers keep failing {{ $labels.instance }}. Its log says why." }
      - alert: TransomStoreFails
        expr: >-
          transom_kv_store_reachable == 0
          or sum without (operation, outcome) (rate(transom_kv_store_entries_total{outcome=~"error|damaged"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The KV store is down, full or corrupt for {{ $labels.instance }}. Its log says which." }
      - alert: TransomRequestKillsWorkers
        expr: increase(transom_quarantine_convictions_total[15m]) > 0
        labels: { severity: critical }
        annotations: { summary: "A request has cost two workers. The log of {{ $labels.instance }} has its id." }
      - alert: TransomRefusals
        expr: >-
          sum by (reason) (rate(transom_refusals_total[5m]))
          / scalar(sum(rate(transom_requests_total[5m]))) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "Over 5% of requests are refused, for the reason {{ $labels.reason }}." }
      - alert: TransomLongWait
        expr: transom_longest_wait_seconds > 60
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "A request has waited over a minute for a token on {{ $labels.instance }}." }
      - alert: TransomSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(transom_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One request in twenty waits over 5 s for its first token." }
      - alert: TransomSlowTokens
        expr: histogram_quantile(0.95, sum by (le) (rate(transom_inter_token_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "One gap between tokens in twenty is over 250 ms." }
