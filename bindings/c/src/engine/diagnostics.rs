//! What an engine tells of its NICs.

use super::{Instance, transfer_engine_t};
use crate::{
    boundary::{code, positive_code},
    pointers::{fill, required, room, write_text},
};
use serde_json::json;
use std::ffi::{c_char, c_int};

/// The load of one RDMA NIC.
#[repr(C)]
pub struct nic_load_stat {
    pub device_name: [c_char; 64],
    /// The bytes that this engine has under way on the NIC.
    pub inflight_bytes: u64,
    /// Always 0: rails are chosen by `inflight_bytes` alone.
    pub ewma_bandwidth_bps: f64,
}

pub type nic_load_stat_t = nic_load_stat;

/// `count` is the room in `stats`, and becomes the number of RDMA NICs in use. Gives 0 or 1.
#[unsafe(no_mangle)]
pub extern "C" fn getNicLoadStats(
    engine: transfer_engine_t,
    stats: *mut nic_load_stat_t,
    count: Option<&mut usize>,
) -> c_int {
    let describe = |(name, inflight_bytes): (String, u64)| {
        let mut device_name = [0; 64];
        let letters = name.bytes().map(|byte| c_char::from_ne_bytes([byte]));
        device_name[..63].iter_mut().zip(letters).for_each(|(place, letter)| *place = letter);
        nic_load_stat { device_name, inflight_bytes, ewma_bandwidth_bps: 0.0 }
    };
    positive_code(|| {
        let (count, loads) =
            (required(count, "count")?, Instance::of(engine)?.engine().nic_loads());
        // SAFETY: the caller vouches for its list.
        let stats = unsafe { room(stats, loads.len().min(*count), "list of statistics") }?;
        *count = loads.len();
        fill(stats, loads.into_iter().map(describe));
        Ok(())
    })
}

/// Writes the names of the RDMA NICs in use, cut to fit: one on each line, or as `{"nics":[...]}`.
#[unsafe(no_mangle)]
pub extern "C" fn showLinks(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
    json: c_int,
) -> c_int {
    code(|| {
        let names = Instance::of(engine)?.engine().nic_loads().into_iter().map(|(name, _)| name);
        let text = match json {
            0 => names.map(|name| name + "\n").collect(),
            _ => json!({"nics": names.collect::<Vec<_>>()}).to_string(),
        };
        // SAFETY: the caller vouches for its buffer.
        unsafe { write_text(&text, buf_out, buf_len) }
    })
}
