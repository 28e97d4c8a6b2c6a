# For a scrape job named `berm` that has every process as a target.
groups:
  - name: berm
    rules:
      - alert: BermProcessDown
        expr: up{job="berm"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: BermNoScheduler
        expr: absent(berm_workers)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No scheduler runs, so nothing is placed, recovered or collected."}
      - alert: BermNoWorker
        expr: max(berm_workers{status="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker takes sandboxes."}
      - alert: BermJobsWaitForWorkers
        expr: max(berm_queue_age_seconds{for="worker"}) > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Jobs wait for a worker with room. Add one."}
      - alert: BermNearCapacity
        expr: max(berm_demand_bytes) / max(berm_capacity_bytes) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Busy sandboxes take over 80% of the workers' memory."}
      - alert: BermWorkerLost
        expr: sum(increase(berm_workers_lost_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A worker was lost, and its sandboxes restart from their checkpoints."}
      - alert: BermWorkerOutOfDisk
        expr: max(berm_workers_out_of_disk) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A worker is down to its reserve of disk, and takes no sandbox."}
      - alert: BermCheckpointsFail
        expr: increase(berm_checkpoint_failures_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot save sandboxes. Check the store and its disk."}
      - alert: BermStartsFail
        expr: increase(berm_start_failures_total[10m]) > 3
        labels: {severity: warning}
        annotations: {summary: "Sandboxes do not start on {{ $labels.instance }}."}
      - alert: BermLeaseLapsed
        expr: increase(berm_lease_lapses_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} could not reach Postgres, and suspended its guests."}
      - alert: BermManyRecoveries
        expr: sum(increase(berm_recoveries_total[15m])) > 10
        labels: {severity: warning}
        annotations: {summary: "Many guests ended without a stop. Their events have the reasons."}
      - alert: BermSchedulerDutyFails
        expr: increase(berm_scheduler_passes_total{outcome="failed"}[2h]) > 1
        labels: {severity: warning}
        annotations: {summary: "The duty {{ $labels.duty }} keeps failing. The scheduler's log has the cause."}
      - alert: BermRequestsFail
        expr: sum(rate(berm_http_request_seconds_count{status=~"5.."}[5m])) / sum(rate(berm_http_request_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of requests fail."}
      - alert: BermWebhooksLag
        expr: max(berm_webhook_lag_seconds) > 120
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Deliveries to webhooks are due, and no API process sends them."}
      - alert: BermAccountsHeldBack
        expr: max(berm_sandboxes_held_back) > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "For an hour, jobs have waited for their accounts' limits or fair shares."}
      - alert: BermStoreNotSealed
        expr: max(berm_store_has_plain_objects) > 0
        for: 7d
        labels: {severity: warning}
        annotations: {summary: "After a week, the store still has objects that are not encrypted. Run `berm verify`."}
