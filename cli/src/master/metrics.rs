//! The master's status, under the names of Mooncake's metrics.

use crate::counted::{family, histogram};
use kvferry_store::{
    Counters, DiskStatus, Status,
    internal::{Call, Misses},
};
use prometheus::{
    GaugeVec, IntCounter, IntCounterVec, Opts, Registry, Result, TextEncoder,
    proto::{MetricFamily, MetricType},
};

/// Each kind of call with its name, and whether Mooncake counts its batches apart.
const CALLS: [(Call, &str, bool); 10] = [
    (Call::PutStart, "put_start", true),
    (Call::PutEnd, "put_end", true),
    (Call::PutRevoke, "put_revoke", true),
    (Call::Locate, "get_replica_list", true),
    (Call::Exists, "exist_key", true),
    (Call::Remove, "remove", true),
    (Call::RemoveMatching, "remove_all", false),
    (Call::Mount, "mount_segment", false),
    (Call::Unmount, "unmount_segment", false),
    (Call::Ping, "ping", false),
];

pub(super) fn used_and_len(status: &Status) -> (u64, u64) {
    status.segments.iter().fold((0, 0), |sum, segment| (sum.0 + segment.used, sum.1 + segment.len))
}

pub(super) fn text(status: &Status) -> Result<String> {
    let registry = Registry::new();
    add_gauges(&registry, status)?;
    add_counters(&registry, &status.counters)?;
    add_misses(&registry, status.misses)?;
    let mut families = registry.gather();
    families.push(value_sizes(&status.counters));
    TextEncoder.encode_to_string(&families)
}

fn add_gauges(registry: &Registry, status: &Status) -> Result<()> {
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let (used, len) = used_and_len(status);
    let disks = || status.segments.iter().filter_map(|segment| segment.disk);
    let of_disks = |figure: fn(DiskStatus) -> u64| disks().map(figure).sum();
    for (name, help, value) in [
        ("master_allocated_bytes", "Bytes in use", used),
        ("master_total_capacity_bytes", "Bytes of all segments", len),
        ("master_key_count", "Stored objects", status.object_count),
        ("master_soft_pin_key_count", "Objects with a soft pin", status.soft_pinned_count),
        ("master_active_clients", "Clients that lend a segment", status.segments.len() as u64),
        ("master_absent_clients", "Silent holders that may come back", status.absent_count as u64),
        ("master_under_replicated_keys", "Objects that lack a replica", status.wanting_count),
        ("master_is_leader", "1 while this master leads", status.epoch.is_some().into()),
        ("master_operations", "Reads and puts that hold room", status.operation_count as u64),
        ("mem_cache_nums_", "Replicas in memory", status.replica_counts.0 as u64),
        ("file_cache_nums_", "Replicas on disks", status.replica_counts.1 as u64),
        ("master_allocated_file_size_bytes", "Bytes on disks", of_disks(|it| it.used_bytes)),
        (
            "master_total_file_capacity_bytes",
            "Bytes of all disks",
            of_disks(|it| it.capacity_bytes),
        ),
        (
            "master_disk_unwritten_bytes",
            "Bytes that wait for a disk",
            of_disks(|it| it.unwritten_bytes),
        ),
        (
            "master_disks_without_writes",
            "Disks that take no writes",
            of_disks(|it| (!it.takes_writes).into()),
        ),
    ] {
        gauge(name, help, &[])?.with_label_values::<&str>(&[]).set(value as f64);
    }
    let used = gauge("segment_allocated_bytes", "Bytes in use, by segment", &["segment"])?;
    let len = gauge("segment_total_capacity_bytes", "Bytes, by segment", &["segment"])?;
    for segment in &status.segments {
        used.with_label_values(&[&segment.name]).add(segment.used as f64);
        len.with_label_values(&[&segment.name]).add(segment.len as f64);
    }
    let len = gauge(
        "mooncake_tenant_quota_charged_bytes",
        "Bytes of objects, by tenant",
        &["tenant_id"],
    )?;
    let count = gauge("master_tenant_key_count", "Stored objects, by tenant", &["tenant_id"])?;
    for tenant in &status.tenants {
        len.with_label_values(&[&tenant.name]).set(tenant.bytes as f64);
        count.with_label_values(&[&tenant.name]).set(tenant.objects as f64);
    }
    Ok(())
}

fn add_counters(registry: &Registry, counters: &Counters) -> Result<()> {
    let count_as = |name: String, help, value| {
        let counter = IntCounter::new(name, help)?;
        counter.inc_by(value);
        registry.register(Box::new(counter))
    };
    let count = |name: &str, help, value| count_as(format!("master_{name}"), help, value);
    // Mooncake has each of these as a total, and again for its memory.
    for (names, help, value) in [
        (
            ["attempted_evictions_total", "attempted_evictions_mem"],
            "Replicas that found no hole",
            counters.eviction_attempt_count,
        ),
        (
            ["successful_evictions_total", "successful_evictions_mem"],
            "Holes that eviction made",
            counters.eviction_success_count,
        ),
        (["evicted_key_count", "evicted_key_count_mem"], "Evicted objects", counters.evicted_count),
        (
            ["evicted_size_bytes", "evicted_size_bytes_mem"],
            "Bytes of evicted objects",
            counters.evicted_len,
        ),
    ] {
        names.into_iter().try_for_each(|name| count(name, help, value))?;
    }
    let [single, batched] = [false, true].map(|is_batch| counters.calls(Call::Locate, is_batch));
    let read_count = single.items + batched.items;
    for (name, help, value) in [
        ("total_get_nums_", "Keys that were to be read", read_count),
        (
            "valid_get_nums_",
            "Those that were found",
            read_count - single.failed_items - batched.failed_items,
        ),
        ("mem_cache_hit_nums_", "Objects that reads found in memory", counters.memory_hits.0),
        ("mem_cache_hit_bytes_total", "Their bytes", counters.memory_hits.1),
        ("file_cache_hit_nums_", "Objects that reads found only on disks", counters.disk_hits.0),
        ("file_cache_hit_bytes_total", "Their bytes", counters.disk_hits.1),
    ] {
        count_as(name.into(), help, value)?;
    }
    count("put_start_alloc_failures_total", "Objects that found no space", counters.refused_count)?;
    count("promotion_completed_total", "Loaded from a disk", counters.disks.loaded_objects)?;
    count("promotion_completed_bytes_total", "Bytes loaded", counters.disks.loaded_bytes)?;
    count("recovered_replicas_total", "Brought back by holders", counters.recovered_count)?;
    count("rebuilt_replicas_total", "Made in place of lost ones", counters.rebuilt_count)?;
    let disks = counters.disks;
    count("disk_written_objects_total", "Written from memory to a disk", disks.written_objects)?;
    count("disk_written_bytes_total", "Bytes written from memory", disks.written_bytes)?;
    count("disk_relocated_bytes_total", "Bytes written again to be kept", disks.relocated_bytes)?;
    count("disk_loaded_objects_total", "Read from a disk into memory", disks.loaded_objects)?;
    count("disk_loaded_bytes_total", "Bytes read into memory", disks.loaded_bytes)?;
    count("disk_dropped_objects_total", "Evicted before a disk had them", disks.dropped_objects)?;
    count("disk_damaged_replicas_total", "Discarded for damage", disks.damaged_replicas)?;
    let lost = Opts::new("master_lost_objects_total", "Objects that went with their holders");
    let lost = IntCounterVec::new(lost, &["cause"])?;
    for (cause, count) in counters.losses.by_cause() {
        lost.with_label_values(&[cause]).inc_by(count);
    }
    registry.register(Box::new(lost))?;
    for (call, name, has_batches) in CALLS {
        for is_batch in [false, true].into_iter().take(1 + usize::from(has_batches)) {
            let counts = counters.calls(call, is_batch);
            let name = if is_batch { format!("batch_{name}") } else { name.into() };
            count(&format!("{name}_requests_total"), "Requests", counts.requests)?;
            count(
                &format!("{name}_failures_total"),
                "Requests that failed whole",
                counts.failures,
            )?;
            if is_batch {
                count(&format!("{name}_items_total"), "Keys", counts.items)?;
                count(
                    &format!("{name}_failed_items_total"),
                    "Keys that failed",
                    counts.failed_items,
                )?;
            }
        }
    }
    Ok(())
}

fn add_misses(registry: &Registry, misses: Misses) -> Result<()> {
    let all = IntCounter::new("master_missed_keys_total", "Keys that were wanted and not stored")?;
    all.inc_by(misses.keys);
    let help = "An estimate of those that a pool with this much room would have had";
    let avoidable =
        IntCounterVec::new(Opts::new("master_avoidable_misses_total", help), &["room"])?;
    avoidable.with_label_values(&["2x"]).inc_by(misses.hits_with_2x_room);
    avoidable.with_label_values(&["4x"]).inc_by(misses.hits_with_4x_room);
    registry.register(Box::new(all))?;
    registry.register(Box::new(avoidable))
}

fn value_sizes(counters: &Counters) -> MetricFamily {
    let finite = counters.value_counts().filter(|&(bound, _)| bound < u64::MAX);
    let count = counters.value_counts().last().map_or(0, |(_, count)| count);
    let buckets = finite.map(|(bound, count)| (bound as f64, count));
    let sizes = vec![histogram(buckets, count, counters.stored_len as f64)];
    family("master_value_size_bytes", "Sizes of stored objects", MetricType::HISTOGRAM, sizes)
}
