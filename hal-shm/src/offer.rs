//! How an engine says where it runs, and how it admits a lane.
//!
//! Any process of the host can connect to the socket. So an initiator first asks for a *ticket* on
//! the control port, which applies the access rules, and then shows it on the socket. The target
//! answers with the ticket's *receipt*, which shows that the socket is really its own.

use crate::{
    fault::{because, unsupported},
    listener::{SocketIdentity, network_namespace},
};
use kvferry_hal::{Fault, Result};
use kvferry_os::{access::random, panic::Unpoisoned};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, sync::Mutex};

/// Changes with the layout or the meaning of the control block, the ring or a message.
const VERSION: u64 = 3;
/// Beyond this many tickets that were not shown, the oldest is void.
const TICKET_COUNT_MAX: usize = 4096;

/// An engine's part of the descriptor. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Offer {
    version: u64,
    /// The id of the running kernel, which all its containers share.
    boot_id: String,
    /// Random, and part of the name of its socket. Other versions may lack this and the rest.
    #[serde(default)]
    socket: u64,
    #[serde(default)]
    pub(crate) identity: SocketIdentity,
}

/// The target's answer to a handshake.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub(crate) ticket: [u64; 2],
    pub(crate) receipt: u64,
}

/// The admissions whose tickets are yet to be shown, the oldest first.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<VecDeque<Admission>>);

impl Offer {
    pub(crate) fn new() -> Result<Self> {
        let boot_id = kvferry_os::process::boot_id().map_err(because("/proc is not readable"))?;
        let identity = SocketIdentity { namespace: network_namespace()?, file: None };
        Ok(Self { version: VERSION, boot_id, socket: random()?, identity })
    }

    /// How the names of all sockets of this kernel start. Other hosts may share the folder.
    pub(crate) fn socket_prefix(&self) -> String {
        format!("kvferry-{}-", self.boot_id)
    }

    /// Only for an offer that [shares our host](Self::shares_host_with). Its boot id then equals
    /// ours, and so is safe in a path.
    pub(crate) fn socket_name(&self) -> String {
        format!("{}{:016x}", self.socket_prefix(), self.socket)
    }

    pub(crate) fn shares_host_with(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id
    }

    pub(crate) fn check_against(&self, ours: &Self) -> Result<(), Fault> {
        let cause = if !self.shares_host_with(ours) {
            "the peer is on another host"
        } else if self.version != ours.version {
            "the peer has another version of the same-host transport; run one release at both ends"
        } else {
            return Ok(());
        };
        Err(unsupported(cause))
    }
}

impl Tickets {
    pub(crate) fn issue(&self) -> Result<Admission> {
        let admission = Admission { ticket: [random()?, random()?], receipt: random()? };
        let mut issued = self.0.lock().unpoisoned();
        if issued.len() == TICKET_COUNT_MAX {
            issued.pop_front();
        }
        issued.push_back(admission);
        Ok(admission)
    }

    /// The receipt of a ticket that was issued, and not shown before.
    pub(crate) fn redeem(&self, [first, second]: [u64; 2]) -> Option<u64> {
        let mut issued = self.0.lock().unpoisoned();
        // Both words are always compared, so that the time taken tells nothing of either.
        let is_it = |it: &Admission| (it.ticket[0] ^ first) | (it.ticket[1] ^ second) == 0;
        let at = issued.iter().position(is_it)?;
        issued.remove(at).map(|admission| admission.receipt)
    }
}
