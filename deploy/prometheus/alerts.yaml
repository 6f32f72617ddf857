# Pools that share a Prometheus must differ in the label `namespace`.
groups:
  - name: kvferry
    rules:
      - alert: KvferryNoLeader
        expr: >-
          count by (namespace) (last_over_time(master_is_leader[1d]))
          unless count by (namespace) (master_is_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No master serves the pool, so every call of the store fails."
      - alert: KvferryNoHolders
        expr: master_is_leader == 1 and master_active_clients == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No holder lends memory to the pool, so every put fails."
      - alert: KvferryHolderSilent
        expr: >-
          min_over_time(master_absent_clients[2m]) > 0
          or increase(master_lost_objects_total{cause="silent"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A holder is frozen or cut off from the master. The master's log names it."
      - alert: KvferryObjectsLost
        expr: increase(master_lost_objects_total{cause=~"died|unverified"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Objects were lost with a holder ({{ $labels.cause }})."
      - alert: KvferryPutsRefused
        expr: rate(master_put_start_alloc_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Puts find no space, since pins and leases fill the pool or the objects exceed every segment."
      - alert: KvferryReplicasMissing
        expr: master_under_replicated_keys > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Objects lack a replica, and no other holder can take one."
      - alert: KvferryDiskTakesNoWrites
        expr: master_disks_without_writes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A disk fails, hangs or has had its writes for the day. `kvferry status` names it."
      - alert: KvferryDiskBehind
        expr: rate(master_disk_dropped_objects_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Objects are evicted before a disk has them, since puts come faster than it writes."
      - alert: KvferryDiskDamaged
        expr: increase(master_disk_damaged_replicas_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A disk has returned damaged bytes. The master's log names it."
      - alert: KvferryTransfersFail
        expr: >-
          sum by (namespace, instance) (rate(kvferry_transfer_errors_total[5m]))
          / sum by (namespace, instance) (rate(kvferry_transfer_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the transfers of {{ $labels.instance }} fail."
