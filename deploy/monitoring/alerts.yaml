groups:
  - name: crossdock
    rules:
      - alert: CrossdockCallsFailing
        expr: |
          sum(rate(crossdock_calls_total{outcome=~"internal|engine_failed|unavailable|queue_timeout|overloaded"}[5m]))
            / sum(rate(crossdock_calls_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of calls fail through no fault of the caller
          description: Run `crossdock calls` for the causes, and `crossdock policy history` for a recent edit.
      - alert: CrossdockFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (le) (rate(crossdock_first_token_seconds_bucket{lane="interactive"}[5m])))
            > max(crossdock_first_token_goal_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Chat misses its first-token goal
          description: If calls wait for slots, add endpoints or a spill pool. `crossdock calls` shows queue times.
      - alert: CrossdockPoolDown
        expr: |
          max by (pool) (crossdock_endpoints_healthy) == 0
            and max by (pool) (crossdock_endpoints) > 0
            and max by (pool) (crossdock_pool_drained) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} has no healthy endpoint
          description: Run `crossdock pools` for each endpoint's problem.
      - alert: CrossdockRedisDown
        expr: crossdock_redis_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} cannot reach Redis
          description: Chat is unaffected. Jobs and policy edits wait until Redis is back.
      - alert: CrossdockJobsLate
        expr: max(crossdock_jobs_late) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job is forecast to miss its deadline
          description: Find it with `crossdock batch list`. Add endpoints, or run `crossdock batch update`.
      - alert: CrossdockJobsWaiting
        expr: max(crossdock_jobs_waiting) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A job has been unable to run for an hour
          description: Run `crossdock batch status` for the reason.
      - alert: CrossdockPolicyDiffers
        expr: max(crossdock_policy_version) != min(crossdock_policy_version)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Replicas run different policy versions
          description: Read the log of the replica that is behind. It may lack Redis, or a key that the policy names.
