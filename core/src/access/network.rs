//! Networks in CIDR notation.

use core::{fmt, net::IpAddr, str::FromStr};

/// A range of IPv4 or of IPv6 addresses. An address alone is a network of one.
///
/// ```
/// # use kvferry_core::access::Network;
/// let network: Network = "10.1.0.0/16".parse().unwrap();
/// assert!(network.contains([10, 1, 2, 3].into()));
/// assert!(!network.contains([10, 2, 0, 0].into()));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    address: IpAddr,
    prefix_len: u8,
}

/// Text that is no [`Network`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a network is an IP address with an optional prefix length, such as 10.0.0.0/8")]
pub struct MalformedNetwork;

impl Network {
    /// The entries of a list, however it is punctuated: `a,b`, `a b` or `["a", "b"]`.
    pub fn split(list: &str) -> impl Iterator<Item = &str> {
        let is_separator = |c: char| c.is_whitespace() || ",;[]\"'\u{feff}".contains(c);
        list.split(is_separator).filter(|entry| !entry.is_empty())
    }

    /// An IPv4 address counts as such even in the form that a dual-stack socket gives it.
    pub fn contains(&self, address: IpAddr) -> bool {
        let shared_len = match (self.address, address.to_canonical()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_len >= self.prefix_len.into()
    }
}

impl FromStr for Network {
    type Err = MalformedNetwork;

    fn from_str(text: &str) -> Result<Self, MalformedNetwork> {
        const MAPPED_PREFIX_LEN: u8 = 96;
        let (address, prefix) = text.split_once('/').map_or((text, None), |it| (it.0, Some(it.1)));
        let address: IpAddr = address.parse().or(Err(MalformedNetwork))?;
        let bit_count = if address.is_ipv4() { 32 } else { 128 };
        let prefix_len =
            prefix.map_or(Ok(bit_count), str::parse).ok().filter(|&it| it <= bit_count);
        let prefix_len = prefix_len.ok_or(MalformedNetwork)?;
        let is_mapped = address != address.to_canonical() && prefix_len >= MAPPED_PREFIX_LEN;
        Ok(match is_mapped {
            true => {
                Self { address: address.to_canonical(), prefix_len: prefix_len - MAPPED_PREFIX_LEN }
            }
            false => Self { address, prefix_len },
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.prefix_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_holds_exactly_its_prefix() {
        for (network, inside, outside) in [
            ("10.0.0.0/9", "10.127.255.255", "10.128.0.0"),
            ("10.0.0.7/24", "::ffff:10.0.0.200", "10.0.1.7"),
            ("10.0.0.7", "10.0.0.7", "10.0.0.6"),
            ("0.0.0.0/0", "255.0.0.1", "fd00::1"),
            ("::/0", "fd00::1", "::ffff:10.0.0.1"),
            ("fd00::/8", "fdff::1", "fe00::"),
            ("::ffff:10.0.0.0/104", "10.9.9.9", "11.0.0.0"),
        ] {
            let contains = |address: &str| {
                network.parse::<Network>().unwrap().contains(address.parse().unwrap())
            };
            assert!(contains(inside) && !contains(outside), "{network}");
        }
    }

    #[test]
    fn malformed_network_is_refused() {
        for text in ["", "10.0.0.0/33", "10.0.0.0/", "10.0.0/8", "/8", "::/129", "host", "*"] {
            assert_eq!(text.parse::<Network>(), Err(MalformedNetwork), "{text}");
        }
    }

    #[test]
    fn list_is_split_as_people_type_it() {
        for list in ["a,b", " a, b,\r\n", "a b", "a;b", "[\"a\", 'b']"] {
            assert!(Network::split(list).eq(["a", "b"]), "{list:?}");
        }
    }
}
