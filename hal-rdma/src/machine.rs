//! Where this machine's NICs, GPUs and pages are.

use kvferry_core::{
    address::Span,
    rdma::{
        Affinity, NicSet,
        topology::{PciLocation, near_device, near_node},
    },
};
use nix::libc;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

pub(crate) const SYSFS: &str = "/sys";
const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
const SAMPLE_COUNT: u64 = 8;

/// Mooncake's priority matrix: for a location such as `cpu:0` or `cuda:3`, the names of the NICs to
/// prefer, and of the others that may serve.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Matrix(pub BTreeMap<String, [Vec<String>; 2]>);

impl Matrix {
    /// Reads the sysfs at `root`. GPUs are numbered in the order of their PCI addresses.
    pub(crate) fn detect(root: &Path, nics: &[&str]) -> Self {
        let sites: Vec<_> = nics
            .iter()
            .map(|name| Site::at(&root.join("class/infiniband").join(name).join("device")))
            .collect();
        let pci_locations: Vec<_> = sites.iter().map(Site::pci_location).collect();

        let number = |path: PathBuf| path.file_name()?.to_str()?.strip_prefix("node")?.parse().ok();
        let mut nodes: Vec<u32> =
            children(&root.join("devices/system/node")).filter_map(number).collect();
        nodes.extend(nodes.is_empty().then_some(0));
        let nodes =
            nodes.into_iter().map(|node| (format!("cpu:{node}"), near_node(node, &pci_locations)));

        let gpus = gpus(root).enumerate().map(|(at, path)| {
            (format!("cuda:{at}"), near_device(Site::at(&path).pci_location(), &pci_locations))
        });

        let names = |set: NicSet| set.iter().map(|nic| nics[nic].to_owned()).collect();
        Self(
            nodes
                .chain(gpus)
                .map(|(location, it)| (location, [names(it.preferred), names(it.others)]))
                .collect(),
        )
    }

    /// The affinity of `location` among `nics`. A location that is not listed, or has none of
    /// them, may use any.
    pub(crate) fn affinity(&self, location: &str, nics: &[&str]) -> Affinity {
        let among = |names: &Vec<String>| -> NicSet {
            (0..nics.len()).filter(|&nic| names.iter().any(|name| name == nics[nic])).collect()
        };
        match self.0.get(location).map(|row| row.each_ref().map(among)) {
            Some([preferred, others]) if preferred.len() + others.len() > 0 => {
                Affinity { preferred, others }
            }
            _ => Affinity::any(nics.len()),
        }
    }

    /// The NUMA nodes that prefer some NIC.
    pub(crate) fn near_nodes(&self) -> Vec<u32> {
        let rows = self.0.iter().filter(|(_, [preferred, _])| !preferred.is_empty());
        rows.filter_map(|(location, _)| location.strip_prefix("cpu:")?.parse().ok()).collect()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.0.values().flatten().flatten()
    }

    /// Mooncake takes each name in a matrix for a NIC that exists.
    pub(crate) fn keep_only(&mut self, nics: &[&str]) {
        self.0
            .values_mut()
            .flatten()
            .for_each(|names| names.retain(|name| nics.contains(&&**name)));
        self.0.retain(|_, row| row.iter().any(|names| !names.is_empty()));
    }
}

struct Site {
    node: Option<u32>,
    path: String,
}

impl Site {
    fn at(device: &Path) -> Self {
        let path = device.canonicalize().unwrap_or_default().to_string_lossy().into_owned();
        Self { node: read(device, "numa_node").parse().ok(), path }
    }

    fn pci_location(&self) -> PciLocation<'_> {
        PciLocation { node: self.node, path: &self.path }
    }
}

pub(crate) fn read(folder: &Path, name: &str) -> String {
    fs::read_to_string(folder.join(name)).unwrap_or_default().trim().to_owned()
}

pub(crate) fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    paths.sort();
    paths.into_iter()
}

fn gpus(root: &Path) -> impl Iterator<Item = PathBuf> {
    let is_gpu = |path: &PathBuf| {
        read(path, "vendor") == NVIDIA && read(path, "class").starts_with(DISPLAY_CLASS)
    };
    children(&root.join("bus/pci/devices")).filter(is_gpu)
}

/// `cuda:N` as a [`Matrix`] counts GPUs, whatever this process calls it, or else `*`.
pub(crate) fn gpu_location(root: &Path, pci_address: &str) -> String {
    let is_it =
        |path: PathBuf| path.file_name().is_some_and(|it| it.eq_ignore_ascii_case(pci_address));
    gpus(root).position(is_it).map_or("*".into(), |at| format!("cuda:{at}"))
}

/// `cpu:N` if the pages that we sample are all on one NUMA node, and otherwise `*`.
pub(crate) fn location_of(span: Span) -> String {
    let mut nodes = (0..SAMPLE_COUNT).map(|at| node_of(span.start + span.len / SAMPLE_COUNT * at));
    match nodes.next().flatten() {
        Some(node) if nodes.all(|other| other == Some(node)) => format!("cpu:{node}"),
        _ => "*".into(),
    }
}

fn node_of(address: u64) -> Option<libc::c_int> {
    const NODE_OF_ADDRESS: u64 = 3;
    let mut node = 0;
    // SAFETY: the call writes only `node`, and the kernel checks the address.
    let code = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut node, 0u64, 0u64, address, NODE_OF_ADDRESS)
    };
    (code == 0).then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    /// Two sockets, each with four switches that join a GPU to a NIC. The NICs count backwards.
    fn make_sysfs(root: &Path) {
        let make = |path: &str| {
            fs::create_dir_all(root.join(path)).unwrap();
            root.join(path)
        };
        for at in 0..8 {
            let device = |slot, vendor: &str, class: &str| {
                let name = format!("0000:{at}{slot}:00.0");
                let path = make(&format!("devices/pci{}/switch{at}/port{slot}/{name}", at / 4));
                let node = (at / 4).to_string();
                for (file, text) in [("vendor", vendor), ("class", class), ("numa_node", &node)] {
                    fs::write(path.join(file), format!("{text}\n")).unwrap();
                }
                symlink(&path, make("bus/pci/devices").join(name)).unwrap();
                path
            };
            device(0, NVIDIA, "0x030200");
            device(1, NVIDIA, "0x068000");
            let nic = make(&format!("class/infiniband/n{}", 7 - at));
            symlink(device(2, "0x15b3", "0x020700"), nic.join("device")).unwrap();
            make(&format!("devices/system/node/node{}", at / 4));
        }
    }

    #[test]
    fn detection_pairs_eight_gpus_with_their_nics() {
        let root = std::env::temp_dir().join(format!("kvferry-sysfs-{}", std::process::id()));
        make_sysfs(&root);
        let nics = ["n0", "n1", "n2", "n3", "n4", "n5", "n6", "n7"];
        let matrix = Matrix::detect(&root, &nics);
        let locations = ["0000:30:00.0", "0000:31:00.0"].map(|it| gpu_location(&root, it));
        fs::remove_dir_all(root).unwrap();
        assert_eq!(locations, ["cuda:3", "*"]);
        assert_eq!(matrix.0.len(), 10);
        assert_eq!(matrix.0["cpu:0"], [&nics[4..], &nics[..4]]);
        (0..8).for_each(|gpu| assert_eq!(matrix.0[&format!("cuda:{gpu}")][0], [nics[7 - gpu]]));
        assert!(matrix.affinity("cuda:1", &nics).preferred.iter().eq([6]));
        assert_eq!(matrix.affinity("*", &nics), Affinity::any(8));
        assert_eq!(matrix.affinity("cuda:1", &["another"]), Affinity::any(1));
    }
}
