# Alert rules for Prometheus. They expect a scrape job named xskfw.
groups:
  - name: xskfw
    rules:
      - alert: XskfwDown
        expr: up{job="xskfw"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "xskfw on {{ $labels.instance }} does not answer. Unless it fails open, new connections are blocked."
      - alert: XskfwNotForwarding
        expr: xskfw_healthy == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "A port or a worker of {{ $labels.instance }} does not forward. See `xskfw status`."
      - alert: XskfwOverloaded
        expr: sum by (instance) (rate(xskfw_worker_drops_total{reason=~"receive_full|hand_over_full|transmit_full"}[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The workers of {{ $labels.instance }} fall behind and lose packets. See `xskfw top`."
      - alert: XskfwFlowTableNearlyFull
        expr: xskfw_flows / xskfw_flows_max > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The flow table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full. Raise flows.max."
      - alert: XskfwNatPortsRunningOut
        expr: xskfw_nat_ports_used / ignoring (proto) group_left xskfw_nat_ports_max > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.proto }} ports of {{ $labels.address }} are taken."
      - alert: XskfwLosingLogs
        expr: increase(xskfw_log_records_lost_total[10m]) + increase(xskfw_alerts_lost_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The log disk of {{ $labels.instance }} is full or too slow."
      - alert: XskfwRulesSkipped
        expr: xskfw_rules_skipped > 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $value }} rules did not load on {{ $labels.instance }}. `xskfw -T` names them."
