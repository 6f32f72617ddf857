//! RDMA: offering it to peers, and reaching them over as many rails as suit the memory.

mod description;
mod errands;
#[cfg(feature = "_fuzzing")]
pub(crate) mod fuzzing;
mod handshake;
mod link;
mod mailbox;
mod parcel;
mod setup;
mod staging;
mod tracks;
mod view;

pub(crate) use description::describe;
pub(crate) use handshake::answer;
pub(crate) use kvferry_hal_rdma::Pinned;
pub(crate) use link::open;
pub(crate) use setup::survey;
pub use setup::topology;

use crate::{
    Config, LocalAddr, Protocol, Result, Span, control::Descriptor, error::from_fault,
    throttle::Throttle,
};
use kvferry_hal_rdma::{Rdma, Reach};
use std::sync::{Arc, Once};

/// Of what we add to Mooncake's handshake and descriptor.
const VERSION: u64 = 1;

pub(crate) struct Fabric {
    /// `None` if RDMA is off.
    shared: Option<Arc<Shared>>,
    outsider_warning: Once,
}

/// What the links of an engine have in common.
struct Shared {
    rdma: Rdma,
    slots: staging::Slots,
    numbers: errands::Numbers,
    failures: Throttle,
    losses: Throttle,
    fallbacks: Throttle,
    unlisted_warning: Once,
}

impl Fabric {
    /// Fails only on a wrong setting. If the machine is unfit, it warns and is off.
    pub(crate) fn start(config: &Config) -> Result<Self> {
        let rdma = match config.protocol {
            _ if config.force_tcp => None,
            Protocol::TCP => None,
            // The NICs of an NPU's host need not lead anywhere.
            Protocol::ASCEND if setup::named_nics(config).is_empty() => None,
            Protocol::RDMA | Protocol::ASCEND => setup::start(config)?,
            other => {
                log::warn!(
                    "{other} is not available, so transfers between hosts use TCP, which is slower"
                );
                None
            }
        };
        let share = |rdma| Shared {
            rdma,
            slots: Default::default(),
            numbers: Default::default(),
            failures: Throttle::default(),
            losses: Throttle::default(),
            fallbacks: Throttle::default(),
            unlisted_warning: Once::new(),
        };
        Ok(Self { shared: rdma.map(share).map(Arc::new), outsider_warning: Once::new() })
    }

    pub(crate) fn is_on(&self) -> bool {
        self.shared.is_some()
    }

    fn rdma(&self) -> Option<&Rdma> {
        self.shared.as_ref().map(|shared| &shared.rdma)
    }

    pub(crate) fn loads(&self) -> Vec<(String, u64)> {
        let Some(rdma) = self.rdma() else { return Vec::new() };
        rdma.nics().iter().enumerate().map(|(at, nic)| (nic.0.clone(), rdma.load(at))).collect()
    }

    pub(crate) fn reaches(&self, peer: &Descriptor) -> bool {
        let is_understood =
            peer.kvferry.as_ref().is_none_or(|it| it.rdma_versions.contains(&VERSION));
        self.is_on() && peer.protocol == "rdma" && is_understood
    }

    /// For a peer that it does not reach.
    pub(crate) fn report_outsider(&self, peer: &str) {
        if self.is_on() {
            let warn =
                || log::warn!("{peer:?} offers no RDMA, and so is reached by TCP, which is slower");
            self.outsider_warning.call_once(warn);
        }
    }

    pub(crate) fn pin(&self, span: Span) -> Result<Option<Pinned>> {
        self.rdma().map(|rdma| rdma.pin(span, Reach::Peers).map_err(from_fault)).transpose()
    }

    /// It closes the dma-buf of `access`.
    #[cfg(feature = "_device")]
    pub(crate) fn pin_device(&self, span: Span, access: kvferry_hal::NicAccess) -> Result<Pinned> {
        use std::os::fd::{AsFd, FromRawFd, OwnedFd};
        // SAFETY: the descriptor is ours to close.
        let own = |(file, start)| (unsafe { OwnedFd::from_raw_fd(file) }, start);
        let (file, text) = (access.dma_buf.map(own), str::from_utf8(&access.pci_address));
        let gpu = kvferry_hal_rdma::Gpu {
            pci_address: text.unwrap_or_default().trim_end_matches('\0'),
            dma_buf: file.as_ref().map(|(file, start)| (file.as_fd(), *start)),
        };
        shared(self)?.rdma.pin_on_gpu(span, gpu).map_err(from_fault)
    }

    /// Lets our own lanes use `span`, until it is [removed](Self::remove).
    #[cfg(feature = "_device")]
    pub(crate) fn add_local(&self, span: Span) -> Result<()> {
        let add = |rdma: &Rdma| rdma.pin(span, Reach::Local).map(|pinned| rdma.add(pinned));
        self.rdma().map_or(Ok(()), add).map_err(from_fault)
    }

    /// Whether the NICs reach all of `span`.
    #[cfg(feature = "_device")]
    pub(crate) fn has(&self, span: Span) -> bool {
        self.rdma().is_some_and(|rdma| rdma.check_local([span].into_iter()).is_ok())
    }

    pub(crate) fn expose(&self, pinned: Pinned) {
        self.rdma().inspect(|rdma| rdma.add(pinned));
    }

    pub(crate) fn check_local(&self, spans: impl Iterator<Item = Span>) -> Result<()> {
        self.rdma().map_or(Ok(()), |rdma| rdma.check_local(spans).map_err(from_fault))
    }

    pub(crate) fn remove(&self, start: LocalAddr) {
        self.rdma().inspect(|rdma| rdma.remove(start));
    }

    pub(crate) fn cut_off(&self, words: Span) {
        self.rdma().inspect(|rdma| rdma.cut_off(words));
    }

    pub(crate) fn set_paused(&self, is_paused: bool) {
        self.rdma().inspect(|rdma| rdma.set_paused(is_paused));
    }

    pub(crate) fn close(&self) {
        self.rdma().inspect(|rdma| rdma.close());
    }
}

/// For what only an engine with RDMA is asked.
fn shared(fabric: &Fabric) -> Result<&Arc<Shared>> {
    let off =
        || crate::Error::new(crate::ErrorKind::Unsupported, "this engine has no RDMA transport");
    fabric.shared.as_ref().ok_or_else(off)
}
