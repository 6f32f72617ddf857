//! A NIC's port, as this process's network namespace sees it.
//!
//! The kernel's table of GIDs has the entries of every namespace. Each names its interface by a
//! number that counts in its own namespace, so the number does not tell whose the entry is.

use crate::machine::{SYSFS, children, read};
use kvferry_core::rdma::gid::Gid;
use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};
use std::{
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

/// How many interfaces may lie on top of a bond, such as a VLAN and a macvlan.
const UPPER_COUNT_MAX: u32 = 3;

pub(crate) struct PortView {
    /// The port's folder in sysfs.
    port: PathBuf,
    /// The GIDs that this namespace's interfaces would give.
    addresses: Vec<Gid>,
}

impl PortView {
    pub(crate) fn new(nic: &str, port: u8) -> Self {
        let addresses = getifaddrs().into_iter().flatten().filter_map(|it| gid_of(it.address?));
        Self {
            port: Path::new(SYSFS).join(format!("class/infiniband/{nic}/ports/{port}")),
            addresses: addresses.collect(),
        }
    }

    /// NVIDIA's OFED shows zeros for the GIDs of other namespaces, and refuses to connect by them.
    /// Without the port's folder there is no telling, and every GID counts.
    pub(crate) fn shows(&self, index: u32, gid: Gid) -> bool {
        let shown = read(&self.port, &format!("gids/{index}")).parse::<Ipv6Addr>();
        shown.map_or_else(|_| !self.port.exists(), |shown| shown.octets() == gid.0)
    }

    pub(crate) fn has_address(&self, gid: Gid) -> bool {
        self.addresses.contains(&gid)
    }

    /// The ports of the bond under the GID at `index`. It is 1 if we see no bond.
    pub(crate) fn link_count(&self, index: u32) -> usize {
        let name = read(&self.port, &format!("gid_attrs/ndevs/{index}"));
        let mut interface = Path::new(SYSFS).join("class/net").join(name);
        for _ in 0..=UPPER_COUNT_MAX {
            match read(&interface, "bonding/slaves").split_whitespace().count() {
                0 => {}
                count => return count,
            }
            let is_lower = |path: &PathBuf| {
                path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"lower_"))
            };
            match children(&interface).find(is_lower) {
                Some(lower) => interface = lower,
                None => break,
            }
        }
        1
    }
}

/// An Ethernet address gives a link-local GID, even where IPv6 is off.
fn gid_of(address: SockaddrStorage) -> Option<Gid> {
    if let Some(address) = address.as_sockaddr_in() {
        Some(Gid(address.ip().to_ipv6_mapped().octets()))
    } else if let Some(address) = address.as_sockaddr_in6() {
        Some(Gid(address.ip().octets()))
    } else {
        let [a, b, c, d, e, f] = address.as_link_addr()?.addr()?;
        Some(Gid([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
    }
}
