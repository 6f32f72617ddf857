//! An engine as its peers see it: its name, its descriptor, and whether it still has that name.

use crate::{config::Config, inbox::Inbox, memory::Registry, transports::Transports};
use kvferry_core::frame::control::FRAME_LEN_MAX_DEFAULT;
use kvferry_hal::{Descriptor, DescriptorRequest};
use kvferry_os::process::PerProcess;
use std::{
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

/// Room for all of a descriptor but its buffers and NICs. Names have at most 512 bytes.
const FIXED_PART_LEN_MAX: u64 = 4096;
/// The descriptor's key for `PROCESS`.
const PROCESS_KEY: &str = "process";

/// Random, and the same for all engines of one process.
static PROCESS: PerProcess<u64> =
    PerProcess::new(|| RandomState::new().hash_one(std::process::id()));

pub(crate) struct Node {
    pub(crate) config: Config,
    pub(crate) identity: Identity,
    pub(crate) registry: Arc<Registry>,
    pub(crate) transports: Arc<Transports>,
    pub(crate) inbox: Arc<Inbox>,
    /// While another engine has our name, we serve nobody, so that peers go and find that one.
    is_displaced: AtomicBool,
}

/// What an engine is called, and where it is.
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) control_port: u16,
    /// Empty if peers should use the host that they dialled.
    pub(crate) host: String,
    /// Whether `host` is none of this host's addresses, and so may not lead back here.
    pub(crate) is_behind_nat: bool,
    /// Whether it is in a metadata service, where any text is a name.
    pub(crate) is_listed: bool,
    /// Random, so that it tells this engine from any that has its ports later.
    pub(crate) instance: u64,
}

/// Who is to read a descriptor.
#[derive(Clone, Copy)]
pub(crate) enum Audience {
    /// An admitted peer, which may ask for the buffers from an address on.
    Peer { buffers_from: Option<u64> },
    /// The readers of a metadata service, who need not have the token.
    Public,
}

impl Node {
    pub(crate) fn new(
        config: Config,
        identity: Identity,
        registry: Arc<Registry>,
        transports: Arc<Transports>,
    ) -> Self {
        let (inbox, is_displaced) = Default::default();
        Self { config, identity, registry, transports, inbox, is_displaced }
    }

    /// Lists only as many regions as fit a frame.
    pub(crate) fn descriptor(&self, audience: Audience) -> Descriptor {
        let has_token = self.config.token.is_some();
        let (len_max, buffers_from, must_hide_secrets) = match audience {
            Audience::Peer { buffers_from } => (self.config.frame_len_max, buffers_from, false),
            // Mooncake's own HTTP server takes no more than this.
            Audience::Public => (FRAME_LEN_MAX_DEFAULT, None, has_token),
        };
        let regions = if buffers_from.is_none() { self.registry.listed() } else { Vec::new() };
        let room = len_max - FIXED_PART_LEN_MAX;
        let request =
            DescriptorRequest { must_hide_secrets, regions: &regions, buffers_from, room };

        let mut descriptor = Descriptor::default();
        descriptor.name.clone_from(&self.identity.name);
        descriptor.set("instance", self.identity.instance);
        descriptor.set("token", has_token);
        descriptor.set(PROCESS_KEY, *PROCESS);
        self.transports.all().for_each(|transport| transport.describe(&mut descriptor, &request));
        descriptor
    }

    pub(crate) fn is_displaced(&self) -> bool {
        self.is_displaced.load(Ordering::Relaxed)
    }

    /// Returns whether it was displaced before.
    pub(crate) fn set_displaced(&self, is_displaced: bool) -> bool {
        self.transports.all().for_each(|transport| transport.set_paused(is_displaced));
        self.is_displaced.swap(is_displaced, Ordering::Relaxed)
    }
}

pub(crate) fn is_of_this_process(descriptor: &Descriptor) -> bool {
    descriptor.get(PROCESS_KEY).is_some_and(|process| *process == *PROCESS)
}
