//! The names by which engines know each other.

use core::{fmt, net::Ipv6Addr};

/// The longest name, in bytes.
pub const NAME_LEN_MAX: usize = 512;
/// The longest host, as in DNS. It leaves room for whatever an engine adds to its host.
const HOST_LEN_MAX: usize = 255;

/// A host, with the port and the NPU that may follow it.
///
/// ```
/// # use kvferry_core::host::{HostName, Port};
/// let name = HostName::parse("10.0.0.1:12001:npu_2").unwrap();
/// assert_eq!((name.host, name.port, name.npu), ("10.0.0.1", Port::Number(12001), Some(2)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostName<'a> {
    /// A DNS name or an IP address, without brackets.
    pub host: &'a str,
    /// What stood in the port's place.
    pub port: Port,
    /// The `N` of a trailing `:npu_N`.
    pub npu: Option<u32>,
}

/// The port of a [`HostName`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    /// The name has none.
    Absent,
    /// The name has this one.
    Number(u16),
    /// Something else follows the colon. Mooncake allows that where it ignores the port.
    Malformed,
}

/// Why a text is no host name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HostError {
    /// It has no host.
    #[error("the host is empty")]
    Empty,
    /// It is longer than [`NAME_LEN_MAX`], or its host than 255 bytes.
    #[error("a name may have at most {NAME_LEN_MAX} bytes, and a host {HOST_LEN_MAX}")]
    TooLong,
    /// It has none of the known forms.
    #[error("expected host, host:port, [IPv6]:port or host:port:npu_N")]
    Malformed,
}

impl<'a> HostName<'a> {
    /// Splits `text`, less any space around it and slashes before it.
    ///
    /// An IPv6 address needs no brackets before a five-digit port, since no group has five digits.
    /// That is how vLLM writes its peers' names.
    pub fn parse(text: &'a str) -> Result<Self, HostError> {
        if text.len() > NAME_LEN_MAX {
            return Err(HostError::TooLong);
        }
        let text = text.trim().trim_start_matches('/');
        let (text, npu) = match text.rsplit_once(":npu_") {
            Some((rest, npu)) => (rest, Some(npu.parse().map_err(|_| HostError::Malformed)?)),
            None => (text, None),
        };
        let (host, port) = split_port(text).ok_or(HostError::Malformed)?;
        match host.len() {
            0 => return Err(HostError::Empty),
            1..=HOST_LEN_MAX => {}
            _ => return Err(HostError::TooLong),
        }
        let is_stray = |c: char| c.is_whitespace() || c.is_control() || "[]/".contains(c);
        if host.contains(is_stray) || (host.contains(':') && !is_ipv6(host)) {
            return Err(HostError::Malformed);
        }
        let port = port.map_or(Port::Absent, |p| p.parse().map_or(Port::Malformed, Port::Number));
        Ok(Self { host, port, npu })
    }

    /// The name of the engine that listens on `port` of this host.
    pub fn with_port(self, port: u16) -> Self {
        Self { port: Port::Number(port), npu: None, ..self }
    }
}

impl fmt::Display for HostName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            ipv6 if ipv6.contains(':') => write!(f, "[{ipv6}]")?,
            host => f.write_str(host)?,
        }
        if let Port::Number(port) = self.port {
            write!(f, ":{port}")?;
        }
        self.npu.map_or(Ok(()), |npu| write!(f, ":npu_{npu}"))
    }
}

fn split_port(text: &str) -> Option<(&str, Option<&str>)> {
    if let Some(bracketed) = text.strip_prefix('[') {
        return match bracketed.split_once(']')? {
            (host, "") => Some((host, None)),
            (host, rest) => Some((host, Some(rest.strip_prefix(':')?))),
        };
    }
    match text.rsplit_once(':') {
        Some((host, port)) if !is_ipv6(text) => Some((host, Some(port))),
        _ => Some((text, None)),
    }
}

fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    address.parse::<Ipv6Addr>().is_ok() && !zone.contains(':')
}

#[cfg(test)]
mod tests {
    use super::{Port::*, *};
    use alloc::string::ToString;

    #[test]
    fn known_forms_are_split() {
        for (text, host, port, npu) in [
            ("node-1", "node-1", Absent, None),
            (" //10.0.0.1:80\n", "10.0.0.1", Number(80), None),
            ("h:junk", "h", Malformed, None),
            ("h:65536", "h", Malformed, None),
            ("::1", "::1", Absent, None),
            ("::1:123", "::1:123", Absent, None),
            ("::1:15001", "::1", Number(15001), None),
            ("[::1]", "::1", Absent, None),
            ("[::1]:123", "::1", Number(123), None),
            ("fe80::1%eth0", "fe80::1%eth0", Absent, None),
            ("fe80::1%eth0:123", "fe80::1%eth0", Number(123), None),
            ("10.0.0.1:123:npu_2", "10.0.0.1", Number(123), Some(2)),
            ("[::1]:123:npu_15", "::1", Number(123), Some(15)),
        ] {
            assert_eq!(HostName::parse(text), Ok(HostName { host, port, npu }), "{text:?}");
        }
    }

    #[test]
    fn other_forms_are_refused() {
        for text in ["[::1", "[::1]x", "a:b:c", "a b:1", "a\0b", "h:1:npu_x", "http://h:1"] {
            assert_eq!(HostName::parse(text), Err(HostError::Malformed), "{text:?}");
        }
        for text in ["", " ", ":80", "[]:80"] {
            assert_eq!(HostName::parse(text), Err(HostError::Empty), "{text:?}");
        }
        assert_eq!(HostName::parse(&"h".repeat(NAME_LEN_MAX + 1)), Err(HostError::TooLong));
    }

    #[test]
    fn engine_name_brackets_ipv6_and_drops_the_npu() {
        let name = HostName::parse("[::1]:1:npu_3").unwrap();
        assert_eq!(name.with_port(15000).to_string(), "[::1]:15000");
    }

    #[test]
    fn limits_are_exact() {
        let parse = |host_len, len| {
            HostName::parse(&alloc::format!("{:len$}", "h".repeat(host_len))).map(drop)
        };
        assert_eq!(parse(HOST_LEN_MAX, NAME_LEN_MAX), Ok(()));
        assert_eq!(parse(HOST_LEN_MAX + 1, 0), Err(HostError::TooLong));
        assert_eq!(parse(1, NAME_LEN_MAX + 1), Err(HostError::TooLong));
    }
}
