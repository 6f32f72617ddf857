//! This machine's NUMA nodes, NICs, devices and limits.

use super::report::{Level, Report};
use anyhow::Result;
use indicatif::HumanBytes;
use kvferry::{
    Config, Protocol,
    internal::{Machine, Nic, inspect_machine},
};
use kvferry_os::memory::may_pin_any_memory;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::{fs, path::Path};

/// Returns whether RDMA has a NIC. Hardware that is `asked` for is not optional.
pub(super) fn check(report: &mut Report, config: &Config, asked: Option<Protocol>) -> Result<bool> {
    let (Machine { nics, libraries }, nodes) =
        (inspect_machine(config)?, Path::new("/sys/devices/system/node"));
    for node in numbered(nodes, "node") {
        let cores = fs::read_to_string(nodes.join(&node).join("cpulist")).unwrap_or_default();
        report.add("numa", Level::Note, format!("{node} has the cores {}", cores.trim()));
    }
    let nic_count = nics.iter().flatten().filter(|nic| nic.port.is_ok()).count() as u64;
    let has_nic = nic_count > 0;
    nics.iter().flatten().for_each(|nic| check_nic(report, nic));
    if !has_nic {
        let level = if asked == Some(Protocol::RDMA) { Level::Warning } else { Level::Note };
        let cause =
            nics.err().unwrap_or("no NIC is usable; a container needs /dev/infiniband".into());
        report.add("rdma", level, format!("other hosts are reached by TCP: {cause}"));
    }
    check_memlock(report, nic_count)?;
    for (library, obstacle) in libraries {
        let is_asked = library != "CUDA" && asked == Some(Protocol::ASCEND);
        let devices =
            numbered(Path::new("/dev"), if library == "CUDA" { "nvidia" } else { "davinci" });
        let found = if devices.is_empty() { "no device".into() } else { devices.join(", ") };
        let (level, text) = match obstacle {
            None => (Level::Ok, format!("{library} works, with {found} in /dev")),
            Some(cause) => {
                let level =
                    if is_asked || !devices.is_empty() { Level::Warning } else { Level::Note };
                (level, format!("no {library}, and {found} in /dev: {cause}"))
            }
        };
        report.add("devices", level, text);
    }
    if Path::new("/dev/kfd").exists() {
        let text = "this host has AMD GPUs, whose memory is refused; only host memory moves";
        report.add("devices", Level::Warning, text);
    }
    Ok(has_nic)
}

fn check_nic(report: &mut Report, Nic { name, port, near, is_asked }: &Nic) {
    match port {
        Ok(port) if near.is_empty() => report.add("rdma", Level::Ok, format!("{name}: {port}")),
        Ok(port) => {
            report.add("rdma", Level::Ok, format!("{name}: {port}, for {}", near.join(", ")))
        }
        Err(cause) if *is_asked => {
            report.add(
                "rdma",
                Level::Warning,
                format!("{name}: {cause}; mend it, or leave it out"),
            );
        }
        Err(cause) => report.add("rdma", Level::Note, format!("{name} is left out: {cause}")),
    }
}

fn check_memlock(report: &mut Report, nic_count: u64) -> Result<()> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    let size = HumanBytes(limit);
    let remedy = "use `ulimit -l unlimited`, `docker run --ulimit memlock=-1` or CAP_IPC_LOCK";
    let (level, text) = match limit {
        RLIM_INFINITY => (Level::Ok, "unlimited".into()),
        _ if may_pin_any_memory() => (Level::Ok, format!("{size}, which CAP_IPC_LOCK lifts")),
        _ if nic_count > 0 => {
            let share = HumanBytes(limit / nic_count);
            let text = format!("{size}, against which each NIC counts the memory again");
            (Level::Warning, format!("{text}, so RDMA can register only {share}; {remedy}"))
        }
        _ => (Level::Note, format!("{size}, which only RDMA would need more of")),
    };
    report.add("memlock", level, text);
    Ok(())
}

/// The entries of `folder` that are `prefix` and a number, in order.
fn numbered(folder: &Path, prefix: &str) -> Vec<String> {
    let number =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut all: Vec<u32> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number).collect();
    all.sort_unstable();
    all.into_iter().map(|number| format!("{prefix}{number}")).collect()
}
