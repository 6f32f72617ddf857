//! Reaching other processes for real: one of our own, a peer, a master and its holders.

use super::report::{Level, Report};
use crate::{status, text::fill};
use anyhow::{Context, Result, ensure};
use kvferry::{
    Config, Engine, ErrorKind, Path,
    internal::{Rail, Route, check_rails, route},
};
use std::{ffi::OsString, io::Write, process::Command, time::Duration};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
const HOLDER_COUNT_MAX: usize = 4;

/// Starts a second process, which tries this one's socket.
pub(super) fn check_same_host(
    report: &mut Report,
    launcher: &[OsString],
    config: Config,
) -> Result<()> {
    let engine = Engine::start(config)?;
    let (program, words) = launcher.split_first().context("there is no program to start")?;
    let mut child = Command::new(program);
    let done = child.args(words).args(["doctor", "--try-parent", engine.name()]).output()?;
    ensure!(done.status.success(), "a second process failed: {}", done.stderr.escape_ascii());
    let (level, text) = match String::from_utf8_lossy(&done.stdout).trim() {
        "" => (Level::Ok, "processes of this host share memory".into()),
        cause => (Level::Warning, format!("processes of this host use TCP: {cause}")),
    };
    report.add("same-host", level, text);
    Ok(())
}

pub(super) fn try_parent(parent: &str) -> Result<()> {
    let route = route(&Engine::start(Config::new("127.0.0.1")?)?, parent)?;
    Ok(writeln!(std::io::stdout(), "{}", route.same_host_obstacle.unwrap_or_default())?)
}

/// `name` is an engine's, or that of a holder in the pool of `master`.
pub(super) fn check_peer(report: &mut Report, engine: &Engine, name: &str, master: Option<&str>) {
    let segments = master.and_then(|it| status::ask(it).ok()).map(|pool| pool.segments);
    let holder = segments.iter().flatten().find(|segment| segment.name == name);
    check_engine(report, "peer", engine, holder.map_or(name, |it| &it.engine), name);
}

/// The report calls the engine `peer` by `name`.
fn check_engine(
    report: &mut Report,
    subject: &'static str,
    engine: &Engine,
    peer: &str,
    name: &str,
) {
    // A peer that cannot be asked is reported below.
    report_rails(report, subject, &check_rails(engine, peer).unwrap_or_default());
    let Route { is_kvferry, path, same_host_obstacle, rdma_obstacle } = match route(engine, peer) {
        Ok(route) => route,
        Err(error) => {
            let text = format!("{name:?} fails: {error}{}", remedy(error.kind()));
            return report.add(subject, Level::Failure, text);
        }
    };
    let kind = if is_kvferry { "kvferry" } else { "Mooncake, or speaks as it does," };
    let Some(path) = path else {
        let text = format!("{name:?} is {kind} but has no memory to read, so no path was tested");
        return report.add(subject, Level::Note, text);
    };
    report.add(subject, Level::Ok, format!("{name:?} is {kind} and is reached by {path}"));
    let mut explain =
        |path, cause: &str| report.add(subject, Level::Note, format!("not {path}: {cause}"));
    match path {
        Path::Tcp => {
            let other = "the peer has turned this process away; see its log";
            explain("the same-host path", same_host_obstacle.as_deref().unwrap_or(other));
            explain("rdma", rdma_obstacle.as_deref().unwrap_or("no rail to it works"));
        }
        Path::CrossMemory | Path::SharedRing => {
            explain("shared-memory", "that needs one user, and memory from the peer's `allocate`")
        }
        _ => {}
    }
}

/// Some networks join only the NICs of one name, so a failure between two others is just a note, as
/// long as each of the two has a rail that works.
fn report_rails(report: &mut Report, subject: &'static str, rails: &[Rail]) {
    let working = || rails.iter().filter(|rail| rail.outcome.is_ok());
    for of_one_nic in rails.chunk_by(|a, b| a.ours == b.ours) {
        let reached = of_one_nic.iter().filter(|rail| rail.outcome.is_ok());
        let names: Vec<_> = reached.clone().map(|rail| format!("{:?}", rail.theirs)).collect();
        if let Some(Rail { ours, outcome, .. }) = reached.clone().next() {
            let verb = if *outcome == Ok(0) { "reaches" } else { "reads from" };
            report.add(subject, Level::Ok, format!("{ours} {verb} {}", names.join(", ")));
        }
    }
    for Rail { ours, theirs, outcome } in rails {
        let Err(cause) = outcome else { continue };
        let is_spare = ours != theirs
            && working().any(|rail| rail.ours == *ours)
            && working().any(|rail| rail.theirs == *theirs);
        let level = if is_spare { Level::Note } else { Level::Failure };
        report.add(subject, level, format!("the rail from {ours} to {theirs:?} fails: {cause}"));
    }
}

fn remedy(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Unreachable | ErrorKind::TimedOut => {
            "; check that it runs under this name, and that its two ports are open to this host \
             (15000 to 17000, or MC_MIN_RPC_PORT to MC_MAX_RPC_PORT)"
        }
        ErrorKind::UnknownHost | ErrorKind::InvalidInput => {
            "; give its host and port, or --metadata if it is listed in a service"
        }
        _ => "",
    }
}

/// `lends` is whether the servers themselves add a segment to the pool.
pub(super) fn check_master(report: &mut Report, engine: &Engine, master: &str, lends: bool) {
    let pool = match status::ask(master) {
        Ok(pool) => pool,
        Err(error) => {
            let remedy = "it must be a `kvferry master`, at its --rpc_port";
            return report.add("master", Level::Failure, format!("{error:#}; {remedy}"));
        }
    };
    let ((used, capacity), count) = (status::totals(&pool), pool.segments.len());
    report.add(
        "master",
        Level::Ok,
        format!("it answers; segments: {count}, with {}", fill(used, capacity)),
    );
    if count == 0 && !lends {
        let text = "every put fails while no memory is lent; set global_segment_size, or run `kvferry node`";
        report.add("master", Level::Warning, text);
    }
    if let (used, capacity @ 1..) = status::disk_totals(&pool) {
        report.add("disk", Level::Ok, format!("the pool's disks have {}", fill(used, capacity)));
    }
    for segment in pool.segments.iter().filter(|it| it.disk.is_some_and(|disk| !disk.takes_writes))
    {
        let text =
            format!("the disk of {:?} takes no writes; its holder's log says why", segment.name);
        report.add("disk", Level::Warning, text);
    }
    if let count @ 1.. = pool.disks.damaged_replicas {
        let text =
            format!("{count} replicas were damaged; the master's log names the disks to check");
        report.add("disk", Level::Warning, text);
    }
    for segment in pool.segments.iter().take(HOLDER_COUNT_MAX) {
        check_engine(report, "holder", engine, &segment.engine, &segment.name);
    }
}
