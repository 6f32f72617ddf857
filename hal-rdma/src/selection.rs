//! Which of the machine's NICs to use, and how.

use crate::{
    machine::{Matrix, SYSFS},
    nic::{self, Nic, Port},
};
use kvferry_core::rdma::NIC_COUNT_MAX;
use kvferry_hal::{Error, ErrorKind, Fault, FaultKind, Result};
use std::{collections::BTreeMap, path::Path, sync::Arc};

/// How the NICs are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The port of each NIC, from 1 on.
    pub port: u8,
    /// The GID to use, in place of the best.
    pub gid_index: Option<u8>,
    /// The most payload in a packet, if the link takes as much.
    pub mtu: u32,
    /// For the network's priorities, on RoCE.
    pub traffic_class: u8,
    /// For the network's priorities, on InfiniBand.
    pub service_level: u8,
    /// How often a packet is sent again before its rail fails. At 7, Soft-RoCE never gives up.
    pub retry_count: u8,
    /// A longer region is registered in pieces, as is one above a NIC's own limit.
    pub region_len_max: u64,
    /// How many queue pairs a rail has, unless a bond has more ports, or a Mooncake peer insists on
    /// another count.
    pub pair_count: u8,
    /// The position of the partition key in the port's table, on InfiniBand.
    pub partition_index: u16,
    /// Whether a NIC may reorder its accesses to payload on PCIe.
    pub has_relaxed_ordering: bool,
    /// Whether a lane that has no rail may leave its operations to another transport.
    pub may_fall_back: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            port: 1,
            gid_index: None,
            mtu: 4096,
            traffic_class: 0,
            service_level: 0,
            retry_count: 6,
            region_len_max: u64::MAX,
            pair_count: 2,
            partition_index: 0,
            has_relaxed_ordering: true,
            may_fall_back: true,
        }
    }
}

/// Some open NICs, and the memory that each suits.
pub struct Selection {
    pub(crate) nics: Vec<Arc<Nic>>,
    pub(crate) matrix: Matrix,
    pub(crate) settings: Settings,
    /// The NICs that are not among them, each with the reason, and whether it was asked for.
    left_out: Vec<(String, Fault, bool)>,
}

/// What `kvferry doctor` says of one NIC.
pub struct NicReport {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its GID and its MTU, or why it is left out.
    pub port: Result<String, String>,
    /// The memory that prefers it, such as `cpu:0`.
    pub near: Vec<String>,
}

impl Selection {
    /// Takes the NICs that `names` and `matrix` both allow, even if their links are down for now.
    /// With neither, it takes those whose links are up. Fails only if libibverbs does not load.
    ///
    /// `matrix` is Mooncake's priority matrix: for each location, the preferred NICs
    /// and the others.
    pub fn open(
        settings: Settings,
        names: &[String],
        matrix: Option<BTreeMap<String, [Vec<String>; 2]>>,
    ) -> Result<Self, Fault> {
        let matrix = matrix.map(Matrix);
        let mut asked: Vec<_> = match &matrix {
            Some(matrix) if names.is_empty() => matrix.names().cloned().collect(),
            _ => names.to_vec(),
        };
        asked.sort();
        asked.dedup();
        let is_asked = |name: &str| asked.iter().any(|it| it == name);
        let in_matrix =
            |name: &str| matrix.as_ref().is_none_or(|it| it.names().any(|it| it == name));
        let mut all = nic::open_all(settings, |name| {
            in_matrix(name) && (asked.is_empty() || is_asked(name))
        })?;
        let unknown: Vec<_> =
            asked.iter().filter(|&name| all.iter().all(|it| it.0 != *name)).collect();
        let absent = Fault::new(FaultKind::Unsupported, "there is no such device");
        all.extend(unknown.into_iter().map(|name| (name.clone(), Err(absent))));
        all.sort_by(|a, b| a.0.cmp(&b.0));

        let (mut nics, mut left_out) = (Vec::new(), Vec::new());
        for (name, nic) in all {
            let nic = nic.and_then(|nic| match nic.port(None) {
                _ if nics.len() == NIC_COUNT_MAX => {
                    Err(Fault::new(FaultKind::Exhausted, "32 NICs are the most"))
                }
                Err(fault) if !(is_asked(&name) && fault == nic::LINK_DOWN) => Err(fault),
                _ => Ok(nic),
            });
            match nic {
                Ok(nic) => nics.push(Arc::new(nic)),
                Err(fault) => left_out.push((name.clone(), fault, is_asked(&name))),
            }
        }
        let names: Vec<_> = nics.iter().map(|nic| nic.name.as_str()).collect();
        let mut matrix = matrix.unwrap_or_else(|| Matrix::detect(Path::new(SYSFS), &names));
        matrix.keep_only(&names);
        Ok(Self { nics, matrix, settings, left_out })
    }

    /// The priority matrix that was given or else found, less the NICs that are left out.
    pub fn matrix(&self) -> &BTreeMap<String, [Vec<String>; 2]> {
        &self.matrix.0
    }

    /// Every NIC, used or not, with its port as it is now.
    pub fn nic_reports(&self) -> Vec<NicReport> {
        let describe = |(name, port): (&String, Result<Port, Fault>)| {
            let near = self.matrix.0.iter().filter(|(_, [preferred, _])| preferred.contains(name));
            let port = port.map(|port| port.to_string());
            NicReport {
                name: name.clone(),
                port: port.map_err(|fault| Error::from(fault).to_string()),
                near: near.map(|(location, _)| location.clone()).collect(),
            }
        };
        let used = self.nics.iter().map(|nic| (&nic.name, nic.port(None)));
        let left_out = self.left_out.iter().map(|(name, fault, _)| (name, Err(*fault)));
        used.chain(left_out).map(describe).collect()
    }

    /// Logs the NICs that are left out, or fails if that is all of them.
    pub(crate) fn report(&self) -> Result<()> {
        let explain = |(name, fault, _): &(_, _, _)| format!("{name:?}: {}", Error::from(*fault));
        if self.nics.is_empty() {
            let reasons: Vec<_> = self.left_out.iter().map(explain).collect();
            let cause = if reasons.is_empty() {
                "there is no RDMA device".into()
            } else {
                reasons.join("; ")
            };
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        for left_out @ (_, _, is_asked) in &self.left_out {
            let level = if *is_asked { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "RDMA goes without {}", explain(left_out));
        }
        Ok(())
    }
}
