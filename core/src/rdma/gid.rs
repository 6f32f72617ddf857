//! The addresses of a NIC's port, and the choice among them.

use core::{fmt, net::Ipv6Addr, str::FromStr};

/// One address of a port. Its text is 16 bytes in hex, joined by colons.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);

/// An entry of a port's table of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its position, as `MC_GID_INDEX` counts.
    pub index: u32,
    /// The address.
    pub gid: Gid,
    /// Whether it is of RoCE v1, which no router passes.
    pub is_roce_v1: bool,
    /// Whether the address is of another network namespace, as the host's is in a container.
    pub is_foreign: bool,
}

/// The text is not a [`Gid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a GID is 16 bytes in hex, joined by colons")]
pub struct MalformedGid;

impl Gid {
    /// Whether it stands for an IPv4 address.
    pub fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self.0).to_ipv4_mapped().is_some()
    }

    /// Whether no router passes it.
    pub fn is_link_local(self) -> bool {
        let ip = Ipv6Addr::from(self.0);
        ip.to_ipv4_mapped().map_or(ip.is_unicast_link_local(), |ip| ip.is_link_local())
    }
}

/// The entry from which to reach `peer`, or with none the one to advertise.
pub fn choose(entries: impl Iterator<Item = GidEntry>, peer: Option<Gid>) -> Option<GidEntry> {
    let peer = peer.filter(|&gid| gid != Gid::default());
    entries.filter(|entry| entry.gid != Gid::default()).min_by_key(|entry| {
        let (is_ipv4, is_link_local) = (entry.gid.is_ipv4(), entry.gid.is_link_local());
        let differs_in = |mine: bool, of: fn(Gid) -> bool| peer.is_some_and(|it| of(it) != mine);
        let misfit =
            (differs_in(is_ipv4, Gid::is_ipv4), differs_in(is_link_local, Gid::is_link_local));
        (entry.is_foreign, entry.is_roce_v1, misfit, is_link_local, !is_ipv4, entry.index)
    })
}

impl FromStr for Gid {
    type Err = MalformedGid;

    fn from_str(text: &str) -> Result<Self, MalformedGid> {
        let (mut parts, mut bytes) = (text.split(':'), [0; 16]);
        for byte in &mut bytes {
            let part = parts.next().ok_or(MalformedGid)?;
            *byte = u8::from_str_radix(part, 16).map_err(|_| MalformedGid)?;
        }
        if parts.next().is_none() { Ok(Self(bytes)) } else { Err(MalformedGid) }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = self.0;
        write!(f, "{first:02x}")?;
        rest.iter().try_for_each(|byte| write!(f, ":{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::{string::ToString, vec::Vec};

    fn gid(ip: &str) -> Gid {
        Gid(ip.parse::<Ipv6Addr>().unwrap().octets())
    }

    /// As the kernel lists them: each address in version 1, and then in version 2.
    fn table(ips: &[&str]) -> Vec<GidEntry> {
        let entry = |(index, ip)| GidEntry {
            index,
            gid: gid(ip),
            is_roce_v1: index % 2 == 0,
            is_foreign: false,
        };
        (0..).zip(ips.iter().flat_map(|&ip| [ip, ip])).map(entry).collect()
    }

    fn chosen(entries: &[GidEntry], peer: Option<&str>) -> Option<u32> {
        choose(entries.iter().copied(), peer.map(gid)).map(|entry| entry.index)
    }

    #[test]
    fn version_two_and_routable_come_first() {
        for (ips, index) in [
            (&["fe80::1", "::ffff:10.0.0.1"][..], Some(3)),
            (&["fe80::1", "fd00::1", "::ffff:10.0.0.1"], Some(5)),
            (&["fe80::1", "::ffff:169.254.0.1", "fd00::1"], Some(5)),
            (&["::", "fe80::1"], Some(3)),
            (&["::"], None),
        ] {
            assert_eq!(chosen(&table(ips), None), index, "{ips:?}");
        }
    }

    #[test]
    fn container_takes_its_own_address() {
        let mut entries = table(&["fe80::1", "::ffff:10.0.0.1", "fe80::2", "::ffff:10.0.0.2"]);
        entries[..4].iter_mut().for_each(|entry| entry.is_foreign = true);
        assert_eq!(chosen(&entries, None), Some(7));
    }

    #[test]
    fn peer_is_answered_in_its_own_family_and_scope() {
        let entries = table(&["fe80::1", "fd00::1", "::ffff:10.0.0.1"]);
        for (peer, index) in [("fe80::2", 1), ("fd00::2", 3), ("::ffff:10.0.0.2", 5), ("::", 5)] {
            assert_eq!(chosen(&entries, Some(peer)), Some(index), "{peer}");
        }
    }

    #[test]
    fn text_is_mooncakes() {
        let text = "00:00:00:00:00:00:00:00:00:00:ff:ff:0a:00:00:01";
        assert_eq!(gid("::ffff:10.0.0.1").to_string(), text);
        assert_eq!(text.parse(), Ok(gid("::ffff:10.0.0.1")));
        for bad in ["", &text[3..], &[text, ":00"].concat(), &text.replace("ff", "fff")] {
            assert_eq!(bad.parse::<Gid>(), Err(MalformedGid));
        }
    }
}
