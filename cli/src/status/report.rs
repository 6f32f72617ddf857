//! A pool's summary, as text and as JSON.

use super::{disk_totals, totals};
use crate::text::{fill, percentage, plain};
use indicatif::{HumanBytes, HumanCount};
use kvferry_store::{
    DiskStatus,
    internal::{Misses, SegmentSummary, Summary},
};
use serde::Serialize;
use serde_json::{Value, json};
use std::time::Duration;

/// What a pool has done in each second of a recent interval.
#[derive(Serialize)]
pub(super) struct Rates {
    put_bytes: u64,
    read_bytes: u64,
    disk_written_bytes: u64,
    disk_loaded_bytes: u64,
    lookups: u64,
    lookup_hits: u64,
    evicted_objects: u64,
}

impl Rates {
    /// Both summaries must be of one term, and `interval` apart.
    pub(super) fn between(earlier: &Summary, later: &Summary, interval: Duration) -> Self {
        let rate = |count: fn(&Summary) -> u64| {
            let increase = u128::from(count(later).wrapping_sub(count(earlier)));
            (increase * 1000 / interval.as_millis().max(1)).try_into().unwrap_or(u64::MAX)
        };
        Self {
            put_bytes: rate(|it| it.put_bytes),
            read_bytes: rate(|it| it.read_bytes),
            disk_written_bytes: rate(|it| it.disks.written_bytes),
            disk_loaded_bytes: rate(|it| it.disks.loaded_bytes),
            lookups: rate(|it| it.lookups),
            lookup_hits: rate(|it| it.lookup_hits),
            evicted_objects: rate(|it| it.evicted_objects),
        }
    }
}

pub(super) fn json(pool: &Summary, rates: Option<&Rates>) -> Value {
    let ((used, capacity), (disk_used, disk_capacity)) = (totals(pool), disk_totals(pool));
    let mut all = json!(pool);
    all["used_bytes"] = used.into();
    all["capacity_bytes"] = capacity.into();
    all["disk_used_bytes"] = disk_used.into();
    all["disk_capacity_bytes"] = disk_capacity.into();
    all["hit_ratio"] = json!(ratio(pool.lookup_hits, pool.lookups));
    all["hit_ratio_with_2x_room"] = json!(forecast(pool).map(|it| it[0]));
    all["hit_ratio_with_4x_room"] = json!(forecast(pool).map(|it| it[1]));
    if let Some(rates) = rates {
        all["per_second"] = json!(rates);
    }
    all
}

pub(super) fn lines(pool: &Summary, rates: Option<&Rates>) -> Vec<String> {
    let mut lines = Vec::new();
    let mut add = |title: &str, text: String| lines.push(format!("{title:<10}{text}"));
    let ((used, capacity), (disk_used, disk_capacity)) = (totals(pool), disk_totals(pool));
    add("Memory", fill(used, capacity));
    if disk_capacity > 0 {
        let disks = pool.disks;
        let [written, loaded] = [disks.written_bytes, disks.loaded_bytes].map(HumanBytes);
        let [dropped, damaged] = [disks.dropped_objects, disks.damaged_replicas].map(HumanCount);
        add("Disks", fill(disk_used, disk_capacity));
        add("", format!("{written} written, {loaded} read"));
        add("", format!("{dropped} objects dropped unwritten, {damaged} damaged"));
    }
    let (objects, lacking) = (HumanCount(pool.objects), HumanCount(pool.under_replicated_objects));
    add("Objects", format!("{objects}, of which {lacking} lack a replica"));
    for tenant in pool.tenants.iter().filter(|it| pool.tenants.len() > 1 || it.name != "default") {
        let (count, len) = (HumanCount(tenant.objects), HumanBytes(tenant.bytes));
        add("", format!("{}: {count} objects, {len}", plain(&tenant.name)));
    }
    add("Lookups", hits(pool.lookup_hits, pool.lookups));
    add("Reads", hits(pool.read_hits, pool.reads));
    if let Some([twice, four_times]) = forecast(pool).map(|it| it.map(|ratio| 100.0 * ratio)) {
        add(
            "Estimate",
            format!("{twice:.0}% would hit with twice the room, {four_times:.0}% with four times"),
        );
    }
    let (count, len) = (HumanCount(pool.evicted_objects), HumanBytes(pool.evicted_bytes));
    add("Evicted", format!("{count} objects, {len}"));
    let losses =
        pool.lost_objects.by_cause().map(|(cause, count)| format!("{} {cause}", HumanCount(count)));
    add("Lost", losses.join(", "));
    if let Some(rates) = rates {
        let [put, read] = [rates.put_bytes, rates.read_bytes].map(HumanBytes);
        add(
            "A second",
            format!(
                "{put} put, {read} read, {} objects evicted",
                HumanCount(rates.evicted_objects)
            ),
        );
        add("", format!("lookups: {}", hits(rates.lookup_hits, rates.lookups)));
        if disk_capacity > 0 {
            let [written, loaded] =
                [rates.disk_written_bytes, rates.disk_loaded_bytes].map(HumanBytes);
            add("", format!("disks: {written} written, {loaded} read"));
        }
    }
    add("Holders", format!("{} that answer, {} absent", pool.segments.len(), pool.absent_holders));
    lines.extend(pool.absent_names.iter().map(|name| format!("  {:<24} absent", plain(name))));
    lines.extend(pool.segments.iter().flat_map(describe_segment));
    lines
}

/// The hit ratios with twice and four times the room: of the lookups, or of the reads if the
/// clients make no lookups.
fn forecast(pool: &Summary) -> Option<[f64; 2]> {
    let now = ratio(pool.lookup_hits, pool.lookups).or(ratio(pool.read_hits, pool.reads))?;
    let Misses { keys, hits_with_2x_room, hits_with_4x_room } = pool.misses;
    let with = |avoided| now + (1.0 - now) * ratio(avoided, keys).unwrap_or(0.0);
    Some([with(hits_with_2x_room), with(hits_with_4x_room)])
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

fn hits(hit_count: u64, count: u64) -> String {
    format!("{}, of which {} hit", HumanCount(count), percentage(hit_count, count))
}

fn describe_segment(segment: &SegmentSummary) -> impl Iterator<Item = String> {
    let (name, fill) = (plain(&segment.name), fill(segment.used_bytes, segment.capacity_bytes));
    let drain = segment.drain.map_or("", |it| if it.is_over { ", drained" } else { ", draining" });
    let disk = segment.disk.map(|disk| format!("  {:<24} {}", "  its disk", describe_disk(disk)));
    [format!("  {name:<24} {fill}{drain}")].into_iter().chain(disk)
}

fn describe_disk(disk: DiskStatus) -> String {
    let fill = fill(disk.used_bytes, disk.capacity_bytes);
    match disk.takes_writes {
        true => format!("{fill}, {} to write", HumanBytes(disk.unwritten_bytes)),
        false => format!("{fill}, takes no writes"),
    }
}
