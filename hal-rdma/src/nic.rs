//! One RDMA device, and the state of its port.

use crate::{
    Settings,
    handle::{Handle, check},
    port_view::PortView,
    sys::*,
    verbs::{self, Verbs},
};
use kvferry_core::rdma::gid::{self, Gid, GidEntry};
use kvferry_hal::{Fault, FaultKind};
use std::{
    ffi::CStr,
    fmt,
    net::Ipv6Addr,
    ptr, slice,
    sync::{Mutex, atomic::AtomicU64},
};

/// The PCI vendor of the Elastic Fabric Adapter.
const AMAZON: u32 = 0x1d0f;

pub(crate) const LINK_DOWN: Fault = Fault::new(FaultKind::Disconnected, "the NIC's link is down");

pub(crate) struct Nic {
    pub(crate) name: String,
    pub(crate) verbs: &'static Verbs,
    pub(crate) settings: Settings,
    pub(crate) limits: ibv_device_attr,
    pub(crate) context: Handle<ibv_context>,
    pub(crate) domain: Handle<ibv_pd>,
    /// The bytes that lanes have under way on it.
    pub(crate) load: AtomicU64,
    /// See [`QueuePair::initialize_together`](crate::queue_pair::QueuePair::initialize_together).
    pub(crate) initializing: Mutex<()>,
}

/// How a NIC is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address {
    /// On both RoCE and InfiniBand.
    pub(crate) gid: Gid,
    /// On InfiniBand; otherwise 0.
    pub(crate) lid: u16,
}

/// What a port is like just now. A link that returns may have another GID index than before.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    /// The port's own address.
    pub(crate) address: Address,
    /// The position of that GID, as `MC_GID_INDEX` counts.
    pub(crate) gid_index: u8,
    /// In bytes.
    pub(crate) mtu: u32,
    /// Whether the GID is an address of another network namespace.
    pub(crate) is_foreign: bool,
    /// How many physical ports it has, which is more than one for a bond.
    pub(crate) link_count: usize,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} is {}", self.gid_index, Ipv6Addr::from(self.address.gid.0))?;
        if self.is_foreign {
            f.write_str(" (of another network namespace)")?;
        }
        write!(f, ", MTU {}", self.mtu)?;
        if self.link_count > 1 {
            write!(f, ", a bond of {} ports", self.link_count)?;
        }
        Ok(())
    }
}

/// A device's name, and the result of opening it.
type Opening = (String, Result<Nic, Fault>);

/// One result for each device. Only a device that `is_wanted` is opened.
pub(crate) fn open_all(
    settings: Settings,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<Vec<Opening>, Fault> {
    let (verbs, mut count) = (verbs::load()?, 0);
    // SAFETY: `count` is valid to write.
    let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
    if list.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the list has `count` devices, and is freed only below.
    let devices = unsafe { slice::from_raw_parts(list, count.try_into().unwrap_or(0)) };
    let open = |&device| {
        // SAFETY: a device has a name for as long as it is listed.
        let name = unsafe { CStr::from_ptr((verbs.ibv_get_device_name)(device)) };
        let name = name.to_string_lossy().into_owned();
        let nic = match is_wanted(&name) {
            // SAFETY: the device is in the list, which is freed only below.
            true => unsafe { Nic::open(verbs, device, name.clone(), settings) },
            false => Err(Fault::new(FaultKind::Refused, "it was not asked for")),
        };
        (name, nic)
    };
    let nics = devices.iter().map(open).collect();
    // SAFETY: the devices that are open outlive the list, and no other is used again.
    unsafe { (verbs.ibv_free_device_list)(list) };
    Ok(nics)
}

impl Nic {
    /// # Safety
    /// `device` must be in a list that is not yet freed.
    unsafe fn open(
        verbs: &'static Verbs,
        device: *mut ibv_device,
        name: String,
        settings: Settings,
    ) -> Result<Self, Fault> {
        // SAFETY: the caller keeps the list that has `device` from being freed.
        let context = unsafe { (verbs.ibv_open_device)(device) };
        let context = Handle::made(context, "it does not open; check /dev/infiniband")?;
        // SAFETY: the context is open.
        let domain = unsafe { (verbs.ibv_alloc_pd)(context.raw()) };
        let domain = Handle::made(domain, "it has no protection domain to spare");
        // SAFETY: nothing else has the context.
        let close = |_: &Fault| _ = unsafe { (verbs.ibv_close_device)(context.raw()) };
        let domain = domain.inspect_err(close)?;
        let (limits, load, initializing) = Default::default();
        let mut nic = Self { name, verbs, settings, limits, context, domain, load, initializing };
        // SAFETY: the context is open, and `limits` is valid to write.
        let code = unsafe { (verbs.ibv_query_device)(nic.context.raw(), &mut nic.limits) };
        check(code, "it does not tell its limits")?;
        if nic.limits.vendor_id == AMAZON {
            let cause = "it is an AWS EFA, which has no reliable connections, and is not supported";
            return Err(Fault::new(FaultKind::Unsupported, cause));
        }
        Ok(nic)
    }

    /// Fails unless the link is up. `peer` is whom the GID should suit.
    pub(crate) fn port(&self, peer: Option<Gid>) -> Result<Port, Fault> {
        let (Settings { port, gid_index, mtu, .. }, mut state) =
            (self.settings, Default::default());
        // SAFETY: the context is open, and `state` is valid to write.
        let code = unsafe { (self.verbs.ibv_query_port)(self.context.raw(), port, &mut state) };
        check(code, "the NIC has no such port (MC_IB_PORT)")?;
        let unfit = |cause| Fault::new(FaultKind::Disconnected, cause);
        if state.state != IBV_PORT_ACTIVE {
            return Err(LINK_DOWN);
        }
        let view = PortView::new(&self.name, port);
        let mut entries = self.gids(state.gid_tbl_len, &view).into_iter();
        let entry = match gid_index {
            Some(index) => (entries.find(|entry| entry.index == u32::from(index)))
                .ok_or(unfit("the NIC has no GID at MC_GID_INDEX for this network namespace")),
            None => gid::choose(entries, peer).ok_or(unfit(
                "the NIC has no GID for this network namespace; a pod needs an interface on it",
            )),
        }?;
        Ok(Port {
            address: Address { gid: entry.gid, lid: state.lid },
            gid_index: entry.index.try_into().map_err(|_| unfit("its GID index is above 255"))?,
            mtu: mtu.min(128 << state.active_mtu),
            is_foreign: entry.is_foreign,
            link_count: view.link_count(entry.index),
        })
    }

    /// The kernel's table has the entries of every network namespace.
    fn gids(&self, port_table_len: u32, view: &PortView) -> Vec<GidEntry> {
        let len = port_table_len as usize * usize::from(self.limits.phys_port_cnt);
        // The kernel takes a table of less than 64 KiB, and fills in only the entries in use.
        let mut table = vec![ibv_gid_entry::default(); len.min(2047)];
        let (query, entry_len) = (self.verbs._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the table has that many entries of that length.
        let count =
            unsafe { query(self.context.raw(), table.as_mut_ptr(), table.len(), 0, entry_len) };
        table.truncate(count.try_into().unwrap_or(0));
        table.retain(|entry| entry.port_num == u32::from(self.settings.port));
        let translate = |entry: ibv_gid_entry| {
            let gid = Gid(std::array::from_fn(|at| entry.gid[at / 8].to_ne_bytes()[at % 8]));
            view.shows(entry.gid_index, gid).then(|| GidEntry {
                index: entry.gid_index,
                gid,
                is_roce_v1: entry.gid_type == IBV_GID_TYPE_ROCE_V1,
                is_foreign: entry.gid_type != IBV_GID_TYPE_IB && !view.has_address(gid),
            })
        };
        table.into_iter().filter_map(translate).collect()
    }

    pub(crate) fn operations(&self) -> ibv_context_ops {
        // SAFETY: the context is open, and the library never changes its table of functions.
        unsafe { ptr::read(&raw const (*self.context.raw()).ops) }
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            return;
        }
        // SAFETY: every object that was made on the NIC keeps the NIC alive, so none is left.
        unsafe {
            (self.verbs.ibv_dealloc_pd)(self.domain.raw());
            (self.verbs.ibv_close_device)(self.context.raw());
        }
    }
}
