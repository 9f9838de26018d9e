# Prometheus alert rules for any pool. Tune the thresholds to your service.
groups:
  - name: workpool
    rules:
      - alert: WorkpoolUnavailable
        expr: workpool_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} takes no jobs, because it is closing or no worker can start.
      - alert: WorkpoolRefusingJobs
        expr: >
          sum without (code) (rate(workpool_refused_total{code=~"queue_full|ledger_full|unavailable"}[5m]))
          / rate(workpool_submitted_total[5m]) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} refuses {{ $value | humanizePercentage }} of its jobs for want of room or workers.
      - alert: WorkpoolJobsWaitLong
        expr: workpool_oldest_waiting_seconds > 30 and workpool_paused == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A job has waited {{ $value | humanizeDuration }} in pool {{ $labels.pool }}. Delayed jobs count too.
      - alert: WorkpoolJobsStuck
        expr: workpool_stuck_jobs > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} has {{ $value }} jobs that seem stuck. Its dump says where.
      - alert: WorkpoolWorkersRestarting
        expr: increase(workpool_worker_restarts_total[10m]) > 5
        labels:
          severity: warning
        annotations:
          summary: Workers of pool {{ $labels.pool }} keep panicking or failing to start.
      - alert: WorkpoolLeftPaused
        expr: workpool_paused == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} is paused.
      - alert: WorkpoolLedgerFilling
        expr: workpool_ledger_keys / workpool_ledger_capacity_keys > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The ledger of pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full, and will refuse new keys.
      - alert: WorkpoolRedisDown
        expr: workpool_redis_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} cannot reach Redis, and refuses keyed and durable jobs.
      - alert: WorkpoolDeadLetters
        expr: max by (pool) (workpool_shared_dead_letters) > 0
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} has given up on {{ $value }} durable jobs.
