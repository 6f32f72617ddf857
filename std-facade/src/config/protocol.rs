//! The names of transports.

use kvferry_hal::{Error, Result};
use std::{fmt, str::FromStr};

/// A transport, by one of the names that Mooncake knows. Parse it from that name.
///
/// In place of one that this machine or this build lacks, the engine uses TCP and warns once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol(&'static str);

impl Protocol {
    /// The default.
    pub const TCP: Self = Self("tcp");
    /// InfiniBand or RoCE. It needs local memory to be registered too.
    pub const RDMA: Self = Self("rdma");
    /// For Ascend NPUs, also by the name `ascend_direct`. It uses their own links, and for all else
    /// the host's RDMA NICs if it has some.
    pub const ASCEND: Self = Self("ascend");

    #[rustfmt::skip]
    const NAMES: [&str; 15] = [
        "tcp", "rdma", "ascend", "barex", "cxl", "efa", "hip", "maca", "musa", "nvlink",
        "nvlink_intra", "nvmeof", "sunrise_link", "ub", "ubshmem",
    ];
}

impl FromStr for Protocol {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wanted = Some(text.trim()).filter(|name| !name.is_empty()).unwrap_or(Self::TCP.0);
        let wanted =
            if wanted.eq_ignore_ascii_case("ascend_direct") { Self::ASCEND.0 } else { wanted };
        let name = Self::NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(wanted));
        name.map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "unknown protocol {text:?}; use \"tcp\", \"rdma\" or \"ascend\""
            ))
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protocol_ignores_case_but_not_typos() {
        assert_eq!(" RDMA\n".parse::<Protocol>().unwrap().to_string(), "rdma");
        assert_eq!("Ascend_Direct".parse(), Ok(Protocol::ASCEND));
        assert_eq!("".parse(), Ok(Protocol::TCP));
        assert!("rmda".parse::<Protocol>().unwrap_err().to_string().contains("\"rmda\""));
    }
}
