groups:
  - name: tensorbroker
    rules:
      - alert: TensorbrokerDown
        expr: up{job="tensorbroker"} == 0 or absent(up{job="tensorbroker"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A broker cannot be scraped. It is down or stuck, or it refuses the token.

      - alert: TensorbrokerUnhealthy
        expr: tensorbroker_healthy == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The broker {{ $labels.instance }} fails /healthz. Look at its disk and its log.

      - alert: TensorbrokerRestarting
        expr: resets(tensorbroker_uptime_seconds[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: The broker {{ $labels.instance }} has restarted {{ $value }} times in half an hour.

      - alert: TensorbrokerLostData
        expr: tensorbroker_diagnosis{code="data_lost"} > 0
        labels: { severity: critical }
        annotations:
          summary: The broker {{ $labels.instance }} has restarted without its data. Give it a --data-dir that lasts.

      - alert: TensorbrokerNamespaceAtQuota
        expr: tensorbroker_namespace_bytes / tensorbroker_namespace_quota_bytes >= 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The namespace {{ $labels.namespace }} uses {{ $value | humanizePercentage }} of its quota.

      - alert: TensorbrokerAtLimit
        expr: tensorbroker_diagnosis{code=~"memory_full|limit_near|broker_saturated"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The broker {{ $labels.instance }} reports {{ $labels.code }}. `tensorbroker stats` says what to change.

      - alert: TensorbrokerRunHeldUp
        expr: >-
          tensorbroker_diagnosis{code=~"missing_name|no_windows|below_min_size|learner_starved|limiter_holds_actors|queue_full"} > 0
          or tensorbroker_diagnosis{code=~"weights_stale|actor_silent|upstream_unreachable"} > 0
          or tensorbroker_diagnosis{code=~"learner_silent|consumer_stuck|never_read|updates_skipped"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A run on {{ $labels.instance }} reports {{ $labels.code }}. `tensorbroker stats` says what to change.

      - alert: TensorbrokerLosingClients
        expr: sum without (reason) (increase(tensorbroker_departures_total{reason=~"crashed|disconnected|silent"}[10m])) > 5
        labels: { severity: warning }
        annotations:
          summary: Clients of {{ $labels.instance }} keep dying or falling silent. `tensorbroker stats` lists them.

      - alert: TensorbrokerQueueGivingUp
        expr: increase(tensorbroker_queue_dropped_total{reason="max_deliveries"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The queue {{ $labels.namespace }}/{{ $labels.name }} drops items that no consumer could finish.

      - alert: TensorbrokerDiskFilling
        expr: predict_linear(tensorbroker_journal_room_bytes[30m], 3600) < 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: At this rate the disk of {{ $labels.instance }} is full within an hour.
