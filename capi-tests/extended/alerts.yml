# For `promtool test rules`.
rule_files: [../../packaging/examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'rdmaresolve_service_up{instance="n1"}', values: 1x10 0x60 }
      - { series: 'rdmaresolve_table_fill_ratio{instance="n1"}', values: 1x10 0x60 }
      - { series: 'rdmaresolve_table_fill_ratio{instance="filling"}', values: 0x70 }
      - { series: 'rdmaresolve_backlog{instance="n1"}', values: 0x10 90x60 }
      - { series: 'rdmaresolve_sa_reply_seconds{instance="n1"}', values: 1x70 }
      - { series: 'rdmaresolve_grace_routes_total{instance="n1"}', values: 0x10 0+1x60 }
      - { series: 'rdmaresolve_paths_refused_total{instance="n1"}', values: 0x10 0+1x60 }
    promql_expr_test:
      - { expr: count(ALERTS), eval_time: 9m, exp_samples: [] }
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 60m, exp_samples: [{ labels: "{}", value: 5 }] }
