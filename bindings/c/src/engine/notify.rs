//! Messages for a peer's application.

use super::{Instance, transfer_engine_t};
use crate::{
    boundary::{Failure, Result, call, code},
    pointers::{Text, required},
};
use kvferry::{Engine, Notification};
use kvferry_os::process::PerProcess;
use std::{
    collections::BTreeMap,
    ffi::{c_char, c_int},
    mem::MaybeUninit,
    ptr,
    sync::{Arc, Mutex, PoisonError},
};

/// A notification.
#[repr(C)]
pub struct notify_msg {
    pub name: *mut c_char,
    pub msg: *mut c_char,
}

pub type notify_msg_t = notify_msg;

/// What the caller has yet to free, by the address of its list.
static UNFREED: PerProcess<Mutex<BTreeMap<usize, NotificationList>>> =
    PerProcess::new(Mutex::default);

struct NotificationList {
    list: Vec<notify_msg>,
    _texts: Vec<[Vec<u8>; 2]>,
}

// SAFETY: the list's pointers lead only to texts that the same value owns.
unsafe impl Send for NotificationList {}

/// A notification that is yet to be sent.
pub(super) struct Notice {
    peer: Arc<str>,
    name: String,
    message: String,
}

impl Notice {
    pub(super) fn new(instance: &Instance, target: i64, given: &notify_msg) -> Result<Self> {
        // SAFETY: the caller made `given`, which therefore holds two pointers that are null or
        // strings.
        let [name, message] = unsafe { ptr::from_ref(given).cast::<[Text<'_>; 2]>().read() };
        Ok(Self {
            peer: instance.segments.name(&instance.engine(), target)?,
            name: name.get("notification's name")?.into(),
            message: message.get("notification's text")?.into(),
        })
    }

    pub(super) fn send(self, engine: &Engine) -> Result<()> {
        Ok(engine.notify(&self.peer, &self.name, &self.message)?)
    }
}

impl NotificationList {
    fn of(notifications: Vec<Notification>) -> Self {
        let end = |it: Notification| [it.name, it.message].map(|text| (text + "\0").into_bytes());
        let mut texts: Vec<_> = notifications.into_iter().map(end).collect();
        let point = |[name, msg]: &mut [Vec<u8>; 2]| notify_msg {
            name: name.as_mut_ptr().cast(),
            msg: msg.as_mut_ptr().cast(),
        };
        Self { list: texts.iter_mut().map(point).collect(), _texts: texts }
    }
}

/// Sends a notification now. Success means that the peer has it.
#[unsafe(no_mangle)]
pub extern "C" fn genNotifyInEngine(
    engine: transfer_engine_t,
    target_id: u64,
    notify_msg: notify_msg_t,
) -> c_int {
    code(|| {
        let instance = Instance::of(engine)?;
        Notice::new(&instance, target_id.cast_signed(), &notify_msg)?.send(&instance.engine())
    })
}

/// Takes the notifications that have come, and sets `size` to their number. With none, gives null.
#[unsafe(no_mangle)]
pub extern "C" fn getNotifsFromEngine(
    engine: transfer_engine_t,
    size: Option<&mut MaybeUninit<c_int>>,
) -> *mut notify_msg_t {
    let take = || {
        let size = required(size, "size")?.write(0);
        let mut taken = NotificationList::of(Instance::of(engine)?.engine().notifications()?);
        if taken.list.is_empty() {
            return Ok(ptr::null_mut());
        }
        *size = taken.list.len().try_into().map_err(Failure::invalid)?;
        let list = taken.list.as_mut_ptr();
        UNFREED.lock().unwrap_or_else(PoisonError::into_inner).insert(list.addr(), taken);
        Ok(list)
    };
    call(take).unwrap_or(ptr::null_mut())
}

/// Frees what `getNotifsFromEngine` gave, with its strings.
#[unsafe(no_mangle)]
pub extern "C" fn freeNotifsMsgBuf(msg: *mut notify_msg_t, size: c_int) -> c_int {
    let _ = size;
    code(|| match UNFREED.lock().unwrap_or_else(PoisonError::into_inner).remove(&msg.addr()) {
        None if !msg.is_null() => Err(Failure::invalid(format!("{msg:p} has no notifications"))),
        _ => Ok(()),
    })
}
