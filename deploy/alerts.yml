# Prometheus alert rules for adcp-ledger. docs/monitoring.md describes the metrics.
#
# Every process reports the same gauges, so the rules take their maximum. The first rule expects
# the scrape job to be named adcp-ledger. If several deployments share a Prometheus, add the label
# that tells them apart to each `by`.
groups:
  - name: adcp-ledger
    rules:
      - alert: AdcpLedgerDown
        expr: up{job="adcp-ledger"} == 0 or absent(up{job="adcp-ledger"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: An adcp-ledger process cannot be scraped
          description: Nothing is lost, but its work waits unless another replica has its role.

      - alert: AdcpLedgerDatabaseDown
        expr: adcp_ledger_database_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read the ledger's database"
          description: Buys and callbacks get 503 until it can. Run `adcp-ledger doctor`.

      - alert: AdcpLedgerDispute
        expr: max by (seller) (adcp_ledger_open_disputes) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.seller }} has contradicted a settled outcome"
          description: There may be a second buy. See `adcp-ledger list --disputed`.

      - alert: AdcpLedgerWorkOverdue
        expr: max by (seller) (adcp_ledger_overdue_seconds) > 120
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Work for {{ $labels.seller }} is {{ $value | humanizeDuration }} overdue"
          description: No worker is running, or the workers cannot keep up with this seller.

      - alert: AdcpLedgerSellerDown
        expr: max by (seller) (max_over_time(adcp_ledger_seller_outage{state="down"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.seller }} does not answer"
          description: Writes wait, and go out by themselves once it does. `adcp-ledger doctor` gives the error.

      - alert: AdcpLedgerDeadLetters
        expr: max(adcp_ledger_dead_events) > 0
        labels: { severity: critical }
        annotations:
          summary: The sink has refused events for good
          description: Your systems have not heard these outcomes. Mend the sink, then `adcp-ledger outbox retry`.

      - alert: AdcpLedgerKeysMoved
        expr: min by (seller) (adcp_ledger_key_location_change_age_seconds) < 3600
        labels: { severity: critical }
        annotations:
          summary: "The callback keys of {{ $labels.seller }} have moved"
          description: The console shows both locations. Confirm the move with the seller, or pin `jwks_url`.

      - alert: AdcpLedgerNeedsReview
        expr: max by (seller) (adcp_ledger_open_operations{state="needs-review"}) > 0
        labels: { severity: warning }
        annotations:
          summary: "The outcome of writes to {{ $labels.seller }} is not known"
          description: Each one's reason says what to do. See `adcp-ledger list --state needs-review`.

      - alert: AdcpLedgerWritesUnsent
        expr: max by (seller) (adcp_ledger_oldest_open_operation_age_seconds{state="staged"}) > 900
        labels: { severity: warning }
        annotations:
          summary: "A write to {{ $labels.seller }} is unsent after {{ $value | humanizeDuration }}"
          description: The seller is unreachable or busy, or the write is held. It is canceled at `send_before`.

      - alert: AdcpLedgerPauseUnanswered
        expr: max by (seller) (adcp_ledger_oldest_open_operation_age_seconds{state=~"input-required|auth-required"}) > 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.seller }} is waiting for an answer"
          description: Only the operation's owner can answer, and only within `pause_ttl`.

      - alert: AdcpLedgerEventsWaiting
        expr: max(adcp_ledger_oldest_waiting_event_age_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "An event has waited {{ $value | humanizeDuration }}"
          description: The sink is down or slow, or nothing claims events. See `adcp-ledger outbox list`.

      # A series that is new has no increase yet, so it counts from zero.
      - alert: AdcpLedgerCallbacksRefused
        expr: >
          sum by (seller, reason) (
            (adcp_ledger_refused_callbacks_total{seller!=""} unless adcp_ledger_refused_callbacks_total offset 15m)
            or increase(adcp_ledger_refused_callbacks_total{seller!=""}[15m])
          ) > 5
        labels: { severity: warning }
        annotations:
          summary: "Callbacks from {{ $labels.seller }} are refused: {{ $labels.reason }}"
          description: Polls still settle its tasks, but later. docs/sellers.md explains each reason.

      - alert: AdcpLedgerManyNewKeys
        expr: >
          sum by (seller) (
            (adcp_ledger_first_seen_keys_total unless adcp_ledger_first_seen_keys_total offset 1h)
            or increase(adcp_ledger_first_seen_keys_total[1h])
          ) > 5
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.seller }} is signing with many new keys"
          description: A rotation brings one or two. Ask the seller whether its key set is in its own hands.

      - alert: AdcpLedgerSellerSlow
        expr: >
          histogram_quantile(0.95,
            sum by (seller, le) (rate(adcp_ledger_seller_call_seconds_bucket{call="write"}[15m]))
          ) > 30
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Writes to {{ $labels.seller }} are slow"
          description: A write that outlasts the seller's `timeout` is in doubt until it is replayed or read back.

      - alert: AdcpLedgerFrozen
        expr: max(adcp_ledger_freezes) > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Writes have been frozen for an hour
          description: "`adcp-ledger doctor` says by whom and why. A write that is frozen past its `send_before` is canceled."
