# Alerting rules for the metrics of `launch status --prometheus`. List this file under rule_files in prometheus.yml.
groups:
  - name: launch
    rules:
      - alert: LaunchDown
        # Not what is held, asleep, stopped, loading for the first time, or restarting as somebody asked.
        expr: >-
          launch_serving == 0
          unless launch_held == 1
          unless launch_asleep == 1
          unless launch_planned == 1
          unless ignoring (state) launch_state{state=~"starting|stopped"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} returns no tokens. Run: launch incident {{ $labels.name }}"
      - alert: LaunchStartStuck
        expr: >-
          (launch_state{state="starting"} == 1 or launch_planned == 1)
          unless ignoring (state) launch_held == 1
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} has been starting for an hour. Run: launch status"
      - alert: LaunchRestartLoop
        expr: max without (run) (increase(launch_crashes_total[30m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} keeps restarting. Run: launch incident {{ $labels.name }}"
      - alert: LaunchClientsFailing
        expr: launch_error_share > 0.25 unless ignoring (replica) launch_held == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} fails {{ $value | humanizePercentage }} of its clients' requests. Run: launch incident {{ $labels.name }}"
      - alert: LaunchDraftsLost
        # A launcher that has no launch_drafts_lost still reports the acceptance.
        expr: launch_drafts_lost == 1 or launch_draft_acceptance < 0.03
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} serves slowly, without drafts. Run: launch status"
      - alert: LaunchDegraded
        expr: >-
          launch_state{state="degraded"} == 1
          unless ignoring (state) launch_serving == 0
          unless ignoring (state, replica) launch_drafts_lost == 1
          unless ignoring (state, replica) launch_error_share > 0.25
          unless ignoring (state) launch_held == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} is degraded. Run: launch status"
      - alert: LaunchHostMemoryLow
        expr: launch_host_memory_available_bytes < clamp_max(launch_host_memory_limit_bytes / 10, 4 * 2^30)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} on {{ or $labels.host $labels.instance }} is nearly out of host memory. Run: launch status"
      - alert: LaunchHostUnreachable
        expr: launch_host_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} gives no status. Run: launch status --hosts {{ $labels.host }}"
      - alert: LaunchCollectorStale
        # The file is no longer rewritten; or it was there within a day, and is gone; or there has never been one.
        expr: >-
          time() - last_over_time(launch_collected_timestamp_seconds[1d]) > 300
          or absent_over_time(launch_collected_timestamp_seconds[1d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The launcher's metrics from {{ or $labels.instance \"every host\" }} are stale, so its other alerts are blind. Check the cron job."
