groups:
  - name: crossdock
    rules:
      - alert: CrossdockPoolDown
        expr: max by (pool) (crossdock_pool_down) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no healthy endpoint
          description: &next Run `crossdock problems`, or open the dashboard, for the cause and the next step.
      - alert: CrossdockCallsFailing
        expr: max(crossdock_problems{kind="calls_failing"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of calls fail through no fault of the caller
          description: *next
      - alert: CrossdockLaneDrained
        expr: max(crossdock_problems{kind="lane_drained"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Drains have left a lane with no pool
          description: *next
      - alert: CrossdockCallersGiveUp
        expr: max(crossdock_problems{kind="callers_give_up"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Callers hang up before their first token
          description: *next
      - alert: CrossdockReplicaLost
        expr: max(crossdock_problems{kind="replica_lost"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A replica has disappeared without shutting down
          description: *next
      - alert: CrossdockRedisDown
        expr: crossdock_problems{kind="redis_down"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} cannot reach Redis
          description: *next
      - alert: CrossdockEndpointStalled
        expr: max(crossdock_problems{kind="endpoint_stalled"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: An engine's answers have stalled
          description: *next
      - alert: CrossdockEndpointOut
        expr: max(crossdock_problems{kind="endpoint_out"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An endpoint is ejected
          description: *next
      - alert: CrossdockFirstTokenSlow
        expr: max(crossdock_problems{kind="first_token_slow"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Chat misses its first-token goal
          description: *next
      - alert: CrossdockJobsExpired
        expr: max(crossdock_problems{kind="jobs_expired"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A job has expired with lines left
          description: *next
      - alert: CrossdockJobsFailed
        expr: max(crossdock_problems{kind="jobs_failed"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Most of a job's lines have failed
          description: *next
      - alert: CrossdockJobsWaiting
        expr: max(crossdock_problems{kind="jobs_waiting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A job has been unable to run for an hour
          description: *next
      - alert: CrossdockJobsLate
        expr: max(crossdock_problems{kind="jobs_late"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job is forecast to miss its deadline
          description: *next
      - alert: CrossdockEndpointsOverdue
        expr: max(crossdock_problems{kind="endpoints_overdue"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Endpoints that were asked for have not come
          description: *next
      - alert: CrossdockEndpointsUnavailable
        expr: max(crossdock_problems{kind="endpoints_unavailable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods of a pool cannot be scheduled or created
          description: *next
      - alert: CrossdockKubernetesFailing
        expr: max(crossdock_problems{kind="kubernetes_failing"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A pool cannot be followed or scaled through Kubernetes
          description: *next
      - alert: CrossdockWebhookFailing
        expr: max(crossdock_problems{kind="webhook_failing"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenant's webhook keeps failing
          description: *next
      - alert: CrossdockBudgetSpent
        expr: max(crossdock_problems{kind="budget_spent"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A tenant has spent its budget for the month
          description: *next
      - alert: CrossdockPluginFailing
        expr: max(crossdock_problems{kind="plugin_failing"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A plug-in has failed under the live policy
          description: *next
      - alert: CrossdockClockSkewed
        expr: max(crossdock_problems{kind="clock_skewed"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica's clock differs from Redis's
          description: *next
      - alert: CrossdockPolicyRejected
        expr: max(crossdock_problems{kind="policy_rejected"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The policy file was rejected, so the earlier policy is live
          description: *next
      - alert: CrossdockPolicyDiffers
        expr: max(crossdock_problems{kind="policy_behind"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A replica runs an old policy
          description: *next
