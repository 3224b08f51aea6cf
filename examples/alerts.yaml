# Prometheus rules for a farm. The thresholds are a start.
groups:
  - name: ortyard
    rules:
      - alert: OrtyardCoordinatorDown
        expr: absent(ortyard_workers)
        for: 2m
        annotations:
          summary: No coordinator gives metrics.
      - alert: OrtyardJobsWithoutWorkers
        expr: sum(ortyard_queued_jobs) > 0 and sum(ortyard_ready_workers) == 0
        for: 5m
        annotations:
          summary: Jobs are waiting, and no worker takes jobs.
      - alert: OrtyardOldBacklog
        expr: max by (model, pool) (ortyard_oldest_queued_seconds) > 3600
        annotations:
          summary: A job for {{ $labels.model }} has waited for an hour.
      - alert: OrtyardJobsFailing
        expr: >
          sum by (model) (max by (model, code) (rate(ortyard_jobs_failed_total{code!="cancelled"}[10m])))
          > 0.05 * max by (model) (rate(ortyard_jobs_succeeded_total[10m]))
        for: 10m
        annotations:
          summary: More than one job in twenty fails on {{ $labels.model }}.
      - alert: OrtyardRunnersDying
        expr: max by (model) (increase(ortyard_runner_deaths_total[15m])) > 3
        annotations:
          summary: Runners of {{ $labels.model }} keep dying. `ortyard status WORKER` has their last words.
      - alert: OrtyardRefusing
        expr: sum(rate(ortyard_refusals_total{code="busy"}[5m])) > 0
        for: 5m
        annotations:
          summary: A queue or the store is full.
