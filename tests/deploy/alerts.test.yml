# For `promtool test rules`. Each alert meets series that must fire it, and similar ones that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="tensorbroker", instance="down"}', values: 1 0x5 }
      - { series: 'up{job="tensorbroker", instance="blinking"}', values: 1 1 0 0 1 1 }
      - { series: 'up{job="other", instance="down"}', values: 0x6 }
    alert_rule_test:
      - alertname: TensorbrokerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { job: tensorbroker, instance: down, severity: critical }
            exp_annotations: &down
              summary: A broker cannot be scraped. It is down or stuck, or it refuses the token.

  - interval: 1m
    alert_rule_test:
      - alertname: TensorbrokerDown
        eval_time: 3m
        exp_alerts:
          - { exp_labels: { job: tensorbroker, severity: critical }, exp_annotations: *down }

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_healthy{instance="a"}', values: 1 0 0 }
      - { series: 'tensorbroker_healthy{instance="b"}', values: 1 1 0 }
    alert_rule_test:
      - alertname: TensorbrokerUnhealthy
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The broker a fails /healthz. Look at its disk and its log.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_uptime_seconds{instance="a"}', values: 900 5 65 5 65 5 }
      - { series: 'tensorbroker_uptime_seconds{instance="b"}', values: 900 5 65 5 65 125 }
    alert_rule_test:
      - alertname: TensorbrokerRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: The broker a has restarted 3 times in half an hour.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_diagnosis{instance="a", code="memory_full"}', values: 1x12 }
      - { series: 'tensorbroker_diagnosis{instance="a", code="broker_saturated"}', values: 1 1 1 0 1 1 1 0 1 1 1 }
      - { series: 'tensorbroker_diagnosis{instance="a", code="learner_starved"}', values: 2x12 }
      - { series: 'tensorbroker_diagnosis{instance="a", code="below_min_size"}', values: 0x3 1x9 }
      - { series: 'tensorbroker_diagnosis{instance="a", code="queue_full"}', values: 0x12 }
      - { series: 'tensorbroker_diagnosis{instance="a", code="actor_silent"}', values: 0x12 }
      - { series: 'tensorbroker_diagnosis{instance="b", code="weights_stale"}', values: 1x12 }
    alert_rule_test:
      - alertname: TensorbrokerAtLimit
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: a, code: memory_full, severity: warning }
            exp_annotations:
              summary: The broker a reports memory_full. `tensorbroker stats` says what to change.
      - alertname: TensorbrokerRunHeldUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: a, code: learner_starved, severity: warning }
            exp_annotations:
              summary: A run on a reports learner_starved. `tensorbroker stats` says what to change.
          - exp_labels: { instance: b, code: weights_stale, severity: warning }
            exp_annotations:
              summary: A run on b reports weights_stale. `tensorbroker stats` says what to change.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_diagnosis{instance="a", code="data_lost"}', values: 0x5 1x5 }
      - { series: 'tensorbroker_diagnosis{instance="b", code="data_lost"}', values: 0x11 }
      - { series: 'tensorbroker_diagnosis{instance="b", code="learner_silent"}', values: 1x11 }
      - { series: 'tensorbroker_namespace_bytes{namespace="full"}', values: 95x11 }
      - { series: 'tensorbroker_namespace_quota_bytes{namespace="full"}', values: 100x11 }
      - { series: 'tensorbroker_namespace_bytes{namespace="roomy"}', values: 95x11 }
      - { series: 'tensorbroker_namespace_quota_bytes{namespace="roomy"}', values: 200x11 }
      - { series: 'tensorbroker_namespace_bytes{namespace="free"}', values: 95x11 }
    alert_rule_test:
      - alertname: TensorbrokerLostData
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: a, code: data_lost, severity: critical }
            exp_annotations:
              summary: The broker a has restarted without its data. Give it a --data-dir that lasts.
      - alertname: TensorbrokerRunHeldUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: b, code: learner_silent, severity: warning }
            exp_annotations:
              summary: A run on b reports learner_silent. `tensorbroker stats` says what to change.
      - alertname: TensorbrokerNamespaceAtQuota
        eval_time: 10m
        exp_alerts:
          - exp_labels: { namespace: full, severity: warning }
            exp_annotations:
              summary: The namespace full uses 95% of its quota.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_departures_total{instance="a", reason="silent"}', values: 0x5 4x5 }
      - { series: 'tensorbroker_departures_total{instance="a", reason="disconnected"}', values: 0x5 4x5 }
      - { series: 'tensorbroker_departures_total{instance="b", reason="disconnected"}', values: 90x5 92x5 }
      - { series: 'tensorbroker_departures_total{instance="b", reason="closed"}', values: 0+100x11 }
    alert_rule_test:
      - alertname: TensorbrokerLosingClients
        eval_time: 10m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: Clients of a keep dying or falling silent. `tensorbroker stats` lists them.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_queue_dropped_total{namespace="n", name="a", reason="max_deliveries"}', values: 0 0 1 }
      - { series: 'tensorbroker_queue_dropped_total{namespace="n", name="b", reason="max_deliveries"}', values: 7 7 7 }
      - { series: 'tensorbroker_queue_dropped_total{namespace="n", name="b", reason="stale"}', values: 0 5 9 }
    alert_rule_test:
      - alertname: TensorbrokerQueueGivingUp
        eval_time: 2m
        exp_alerts:
          - exp_labels: { namespace: "n", name: a, reason: max_deliveries, severity: warning }
            exp_annotations:
              summary: The queue n/a drops items that no consumer could finish.

  - interval: 1m
    input_series:
      - { series: 'tensorbroker_journal_room_bytes{instance="a"}', values: 6000-100x30 }
      - { series: 'tensorbroker_journal_room_bytes{instance="b"}', values: 60000-100x30 }
    alert_rule_test:
      - alertname: TensorbrokerDiskFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: At this rate the disk of a is full within an hour.
