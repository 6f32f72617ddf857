//! Whom the sidecar serves.

use crate::{
    session::Port,
    shim::{self, Netlink, STDERR, Stream},
};
use core::{ffi::CStr, net::SocketAddr};
use kvferry_core::{
    access::{Denial, Network, local},
    address::{LocalAddr, Span},
};
use kvferry_hal::{Fault, FaultKind};
use rustix::io::Errno;

const MALFORMED: Fault = Fault::new(
    FaultKind::Unsupported,
    "NETWORKS is a list of addresses with optional prefix lengths, such as 10.0.0.0/8,fd00::/8",
);

pub(crate) struct Admission<'a> {
    networks: &'a str,
    netlink: Option<Netlink>,
    denial_count: u64,
}

impl<'a> Admission<'a> {
    pub(crate) fn new(networks: &'a CStr) -> Result<Self, Fault> {
        let networks = networks.to_str().or(Err(MALFORMED))?;
        if Network::split(networks).any(|entry| entry.parse::<Network>().is_err()) {
            return Err(MALFORMED);
        }
        Ok(Self { networks, netlink: Netlink::open(), denial_count: 0 })
    }

    /// If it does not, it says so at both ends.
    pub(crate) fn admits(
        &mut self,
        stream: &Stream,
        port: Port,
        ends @ (_, peer): (SocketAddr, SocketAddr),
    ) -> bool {
        let mut networks = Network::split(self.networks).flat_map(str::parse::<Network>);
        if networks.any(|network| network.contains(peer.ip())) {
            return true;
        }
        let mut is_short = false;
        let verdict = local::check(ends, shim::user(), |request| {
            let reply = self.netlink.as_ref()?.ask(request);
            is_short |= matches!(reply, Err(Errno::NOBUFS | Errno::NOMEM));
            reply.ok()
        });
        // A kernel that is short of memory must not be taken for one that cannot tell users.
        let Err(denial) = verdict else { return !is_short };
        // On the data port, a peer could take it for the payload of its read.
        if port == Port::Control {
            let bytes = Denial::Unlisted.encode();
            _ = stream.send(Span::new(LocalAddr::of(bytes.as_ptr()).0, bytes.len() as u64));
        }
        self.denial_count += 1;
        if self.denial_count.is_power_of_two() {
            let (cause, remedy) = (denial.for_target(), "list its address in NETWORKS");
            shim::print(STDERR, format_args!("turned {peer} away: {cause}; {remedy}"));
        }
        false
    }
}
