# Prometheus rules for the output of `rdmaresolve stats --prometheus`, run as root.
groups:
  - name: rdmaresolve
    rules:
      - alert: RdmaresolveServiceDown
        expr: rdmaresolve_service_up == 0
        for: 5m
        annotations:
          summary: The service on {{ $labels.instance }} is not running, so jobs there ask the SA.
      - alert: RdmaresolveTableEmptied
        # A large fabric fills slowly at first, and one with QoS on and no qos_ports never does.
        expr: rdmaresolve_table_fill_ratio < 0.5 and max_over_time(rdmaresolve_table_fill_ratio[1d]) > 0.9
        for: 30m
        annotations:
          summary: The table on {{ $labels.instance }} was full and is not. The service's log says why.
      - alert: RdmaresolveSaBehind
        expr: rdmaresolve_backlog > 0 and rdmaresolve_sa_reply_seconds > 0.5
        for: 5m
        annotations:
          summary: Routes on {{ $labels.instance }} are queueing for a slow SA.
      - alert: RdmaresolvePathsRefused
        expr: increase(rdmaresolve_paths_refused_total[10m]) > 0
        annotations:
          summary: Paths on {{ $labels.instance }} made no sense and were left to librdmacm. Run rdmaresolve doctor.
      - alert: RdmaresolveSaSilent
        expr: increase(rdmaresolve_grace_routes_total[10m]) > 0
        annotations:
          summary: Routes on {{ $labels.instance }} were given past their ttl, since the SA did not answer.
      - alert: RdmaresolveMapOld
        expr: rdmaresolve_map_age_seconds > 3 * 86400
        annotations:
          summary: The map on {{ $labels.instance }} is over three days old. Check rdmaresolve-map.timer.
      - alert: RdmaresolveMapWrong
        expr: rdmaresolve_map_in_use == 0 or increase(rdmaresolve_map_wrong_guesses_total[1h]) > 100
        for: 30m
        annotations:
          summary: The map on {{ $labels.instance }} no longer fits the fabric. Make it again.
      - alert: RdmaresolveQosPortsWrong
        expr: rdmaresolve_qos_ports_wrong == 1
        annotations:
          summary: The QoS policy names a port that qos_ports on {{ $labels.instance }} does not. Run rdmaresolve doctor on the SM's host.
      - alert: RdmaresolveIpoibStale
        expr: increase(rdmaresolve_ipoib_stale_paths_total[1h]) > 0
        annotations:
          summary: IPoIB on {{ $labels.instance }} keeps paths that have changed, until its link is set down and up.
