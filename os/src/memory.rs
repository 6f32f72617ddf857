//! How much more memory this process can take before the kernel kills it.

mod populate;

pub use populate::{HUGE_PAGE_LEN, populate, populate_reserved};

use kvferry_core::size::ByteSize;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

/// What one version of the memory controller calls things.
struct Version {
    file_system: &'static str,
    /// In `/proc/self/cgroup`, and among the mount's options. Version 2 names none.
    controller: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The entries of `memory.stat` that count what the kernel frees before it kills.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        file_system: "cgroup",
        controller: "memory",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Version {
        file_system: "cgroup2",
        controller: "",
        limit_file: "memory.max",
        usage_file: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

/// The host's memory, and the limits of this process's cgroup and of those above it.
pub struct Limits {
    proc: PathBuf,
    cgroups: Vec<(PathBuf, &'static Version)>,
}

/// What is left under the tightest of the [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Available {
    /// In bytes.
    pub len: u64,
    /// `None` if the host's memory is the tightest.
    cgroup_limit: Option<u64>,
}

impl Limits {
    /// The limits of this process.
    pub fn find() -> Self {
        Self::find_in("/proc".into())
    }

    fn find_in(proc: PathBuf) -> Self {
        let [memberships, mounts] = ["self/cgroup", "self/mountinfo"].map(|it| read(&proc, it));
        let mut cgroups = Vec::new();
        for version in &VERSIONS {
            if let Some((mount_point, own)) = version.locate(&memberships, &mounts) {
                cgroups.extend(own.ancestors().map(|it| (mount_point.join(it), version)));
            }
        }
        Self { proc, cgroups }
    }

    /// `None` if the kernel does not tell. Swap is not counted, since a cache is of no use there.
    pub fn available(&self) -> Option<Available> {
        let host = entry(&read(&self.proc, "meminfo"), "MemAvailable:")
            .map(|len| Available { len, cgroup_limit: None });
        let cgroups = self.cgroups.iter().filter_map(|(folder, version)| version.available(folder));
        cgroups.chain(host).min_by_key(|available| available.len)
    }
}

impl Version {
    /// Where the hierarchy is mounted, and this process's cgroup below that.
    fn locate<'a>(&self, memberships: &'a str, mounts: &'a str) -> Option<(&'a Path, &'a Path)> {
        let has_controller = |list: &str| list.split(',').any(|name| name == self.controller);
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has_controller(controllers).then_some(Path::new(path))
        })?;
        mounts.lines().find_map(|line| {
            let fields: Vec<_> = line.split(' ').collect();
            let [_, _, _, root, mount_point, .., file_system, _, options] = fields[..] else {
                return None;
            };
            let is_ours = file_system == self.file_system
                && (self.controller.is_empty() || has_controller(options));
            // A container may have only its own part of the hierarchy mounted.
            Some((Path::new(mount_point), own.strip_prefix(root).ok()?)).filter(|_| is_ours)
        })
    }

    fn available(&self, folder: &Path) -> Option<Available> {
        let number = |name| read(folder, name).trim().parse::<u64>().ok();
        // Version 2 says "max" for no limit.
        let (limit, usage) = (number(self.limit_file)?, number(self.usage_file)?);
        let statistics = read(folder, "memory.stat");
        let reclaimable = self.reclaimable.iter().filter_map(|name| entry(&statistics, name)).sum();
        let len = limit.saturating_sub(usage.saturating_sub(reclaimable));
        Some(Available { len, cgroup_limit: Some(limit) })
    }
}

impl fmt::Display for Available {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.len >> 20, self.cgroup_limit) {
            (left, Some(limit)) => {
                write!(f, "the cgroup's memory limit of {} MiB leaves {left} MiB", limit >> 20)
            }
            (left, None) => write!(f, "the host has {left} MiB of memory available"),
        }
    }
}

fn read(folder: &Path, name: &str) -> String {
    fs::read(folder.join(name)).map(|it| String::from_utf8_lossy(&it).into()).unwrap_or_default()
}

/// The size that follows `name` in a table.
fn entry(table: &str, name: &str) -> Option<u64> {
    let size = table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    size.parse().ok().map(|ByteSize(len)| len)
}

/// Whether this process may pin any amount of memory, by its limit or by `CAP_IPC_LOCK`.
pub fn may_pin_any_memory() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(limit, _)| limit == RLIM_INFINITY)
        || mask
            .and_then(|it| u64::from_str_radix(it.trim(), 16).ok())
            .is_some_and(|it| it & CAP_IPC_LOCK > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a host with 1,000 kB available. `mount` is the end of a line of `mountinfo`.
    fn available(name: &str, cgroup: &str, mount: &str, files: &[(&str, &str)]) -> Available {
        let root = std::env::temp_dir().join(format!("kvferry-{name}-{}", std::process::id()));
        let mount = mount.replace("ROOT", root.to_str().unwrap());
        let mounts = format!("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:2 {mount}\n");
        let meminfo = "MemFree: 5 kB\nMemAvailable:    1000 kB\n";
        let proc = [("self/cgroup", cgroup), ("self/mountinfo", &mounts), ("meminfo", meminfo)];
        for (path, text) in proc.iter().chain(files) {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
        let available = Limits::find_in(root.clone()).available();
        fs::remove_dir_all(root).unwrap();
        available.unwrap()
    }

    #[test]
    fn version_2_is_bound_by_the_tightest_ancestor() {
        let files = [
            ("sys/pod/box/memory.max", "max\n"),
            ("sys/pod/box/memory.current", "100\n"),
            ("sys/pod/memory.max", "4000\n"),
            ("sys/pod/memory.current", "3000\n"),
            ("sys/pod/memory.stat", "file 900\nshmem 600\ninactive_file 200\nactive_file 100\n"),
        ];
        let mount = "/ ROOT/sys rw shared:9 - cgroup2 cgroup2 rw,nsdelegate";
        let found = available("v2", "0::/pod/box\n", mount, &files);
        assert_eq!(found, Available { len: 1300, cgroup_limit: Some(4000) });
    }

    #[test]
    fn version_1_is_found_in_a_container_that_mounts_only_its_own_cgroup() {
        let files = [
            ("sys/memory.limit_in_bytes", "4000\n"),
            ("sys/memory.usage_in_bytes", "3000\n"),
            ("sys/memory.stat", "active_file 1\ntotal_active_file 20\n"),
        ];
        let mount = "/docker/a ROOT/sys ro - cgroup cgroup rw,memory";
        let found = available("v1", "5:cpu,cpuacct:/b\n4:memory:/docker/a\n0::/\n", mount, &files);
        assert_eq!(found, Available { len: 1020, cgroup_limit: Some(4000) });
    }

    #[test]
    fn host_binds_where_no_cgroup_does() {
        let files = [("sys/memory.max", "max\n"), ("sys/memory.current", "1\n")];
        let found = available("none", "0::/\n", "/ ROOT/sys rw - cgroup2 none rw", &files);
        assert_eq!(found, Available { len: 1_024_000, cgroup_limit: None });
    }
}
