//! `kvferry status`.

use crate::text::{fill, percentage, plain};
use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use kvferry::{Config, Engine};
use kvferry_store::{DiskStatus, Store, StoreConfig, Tenant, internal::Summary};
use serde_json::json;
use std::{
    io::{self, Write},
    time::Duration,
};

/// Whoever asks is waiting, and the master is not about to start.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The master's host and port, or etcd:// and the servers that elect it
    #[arg(long, default_value = "127.0.0.1:50051")]
    master: String,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn ask(master: &str) -> Result<Summary> {
    Ok(connect(master)?.summary()?)
}

pub(crate) fn connect(master: &str) -> Result<Store> {
    connect_as(master, Tenant::default())
}

pub(crate) fn connect_as(master: &str, tenant: Tenant) -> Result<Store> {
    let mut config = Config::new("127.0.0.1")?;
    config.timeout = TIMEOUT;
    config.same_host = false;
    let mut pool = StoreConfig::new(master);
    pool.tenant = tenant;
    Ok(Store::connect(Engine::start(config)?, pool)?)
}

/// The bytes in use, and all.
pub(crate) fn totals(pool: &Summary) -> (u64, u64) {
    pool.segments.iter().fold((0, 0), |(used, capacity), it| {
        (it.used_bytes.saturating_add(used), it.capacity_bytes.saturating_add(capacity))
    })
}

/// As [`totals`], of the disks.
pub(crate) fn disk_totals(pool: &Summary) -> (u64, u64) {
    pool.segments.iter().filter_map(|it| it.disk).fold((0, 0), |(used, capacity), it| {
        (it.used_bytes.saturating_add(used), it.capacity_bytes.saturating_add(capacity))
    })
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let (pool, out) = (ask(&arguments.master)?, &mut io::stdout());
    let (used, capacity) = totals(&pool);
    let (disk_used, disk_capacity) = disk_totals(&pool);
    if arguments.json {
        let mut all = json!(pool);
        all["used_bytes"] = used.into();
        all["capacity_bytes"] = capacity.into();
        all["disk_used_bytes"] = disk_used.into();
        all["disk_capacity_bytes"] = disk_capacity.into();
        all["hit_ratio"] =
            json!((pool.lookups > 0).then(|| pool.lookup_hits as f64 / pool.lookups as f64));
        return Ok(writeln!(out, "{all}")?);
    }
    let hits = |hits, all| format!("{}, of which {} hit", HumanCount(all), percentage(hits, all));
    let (objects, lacking) = (HumanCount(pool.objects), HumanCount(pool.under_replicated_objects));
    writeln!(out, "Fill      {}", fill(used, capacity))?;
    if disk_capacity > 0 {
        let disks = pool.disks;
        let [written, loaded] = [disks.written_bytes, disks.loaded_bytes].map(HumanBytes);
        let [dropped, damaged] = [disks.dropped_objects, disks.damaged_replicas].map(HumanCount);
        writeln!(out, "Disks     {}", fill(disk_used, disk_capacity))?;
        writeln!(
            out,
            "          {written} written, {loaded} read; {dropped} objects dropped unwritten, {damaged} damaged"
        )?;
    }
    writeln!(out, "Objects   {objects}, of which {lacking} lack a replica")?;
    for tenant in pool.tenants.iter().filter(|it| pool.tenants.len() > 1 || it.name != "default") {
        let (count, len) = (HumanCount(tenant.objects), HumanBytes(tenant.bytes));
        writeln!(out, "  {:<24} {count} objects, {len}", plain(&tenant.name))?;
    }
    writeln!(out, "Lookups   {}", hits(pool.lookup_hits, pool.lookups))?;
    writeln!(out, "Reads     {}", hits(pool.read_hits, pool.reads))?;
    let (count, len) = (HumanCount(pool.evicted_objects), HumanBytes(pool.evicted_bytes));
    writeln!(out, "Evicted   {count} objects, {len}")?;
    let losses =
        pool.lost_objects.by_cause().map(|(cause, count)| format!("{} {cause}", HumanCount(count)));
    writeln!(out, "Lost      {}", losses.join(", "))?;
    writeln!(out, "Segments  {} that answer, {} silent", pool.segments.len(), pool.absent_holders)?;
    for segment in &pool.segments {
        let (name, fill) = (plain(&segment.name), fill(segment.used_bytes, segment.capacity_bytes));
        let drain =
            segment.drain.map_or("", |it| if it.is_over { ", drained" } else { ", draining" });
        writeln!(out, "  {name:<24} {fill}{drain}")?;
        if let Some(disk) = segment.disk {
            writeln!(out, "  {:<24} {}", "  its disk", describe_disk(disk))?;
        }
    }
    Ok(())
}

fn describe_disk(disk: DiskStatus) -> String {
    let fill = fill(disk.used_bytes, disk.capacity_bytes);
    match disk.takes_writes {
        true => format!("{fill}, {} to write", HumanBytes(disk.unwritten_bytes)),
        false => format!("{fill}, takes no writes"),
    }
}
