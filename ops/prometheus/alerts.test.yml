rule_files: [alerts.yml]
tests:
  - name: a fleet that fills up and loses a worker
    interval: 1m
    input_series:
      - {series: 'berm_queue_age_seconds{for="worker"}', values: 0x5 60+60x15}
      - {series: 'berm_queue_age_seconds{for="sandbox"}', values: 900x21}
      - {series: berm_workers_lost_total, values: 0x10 1x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: BermJobsWaitForWorkers}
      - eval_time: 15m
        alertname: BermJobsWaitForWorkers
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Jobs wait for a worker with room. Add one.}
      - {eval_time: 8m, alertname: BermWorkerLost}
      - eval_time: 15m
        alertname: BermWorkerLost
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A worker was lost, and its sandboxes restart from their checkpoints."}
