//! The numbers by which requests name their peers.

use super::{Instance, transfer_engine_t};
use crate::{
    boundary::{Failure, Result, call, code},
    pointers::Text,
};
use kvferry::Engine;
use std::{
    collections::HashMap,
    ffi::c_int,
    sync::{Arc, PoisonError, RwLock},
};

/// A peer. It stays valid as long as the engine, even if that peer restarts.
pub type segment_id_t = i32;
/// Another name for `segment_id_t`.
pub type segment_handle_t = i32;

/// The engine itself.
pub const LOCAL_SEGMENT: segment_id_t = 0;

#[derive(Default)]
pub(super) struct Segments(RwLock<Table>);

#[derive(Default)]
struct Table {
    /// The peers' names, of which the first has the id 1.
    names: Vec<Arc<str>>,
    ids: HashMap<Arc<str>, segment_id_t>,
}

impl Segments {
    pub(super) fn name(&self, engine: &Engine, id: i64) -> Result<Arc<str>> {
        let table = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let name = match usize::try_from(id) {
            Ok(0) => Some(engine.name().into()),
            id => id.ok().and_then(|id| table.names.get(id - 1).cloned()),
        };
        name.ok_or_else(|| Failure::invalid(format!("openSegment did not give the id {id}")))
    }

    fn id(&self, name: &str) -> Result<segment_id_t> {
        let mut table = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(&id) = table.ids.get(name) {
            return Ok(id);
        }
        let id = segment_id_t::try_from(table.names.len() + 1);
        let (id, name) = (id.map_err(|_| Failure::invalid("no segment id is left"))?, name.into());
        table.names.push(Arc::clone(&name));
        table.ids.insert(name, id);
        Ok(id)
    }
}

fn open(handle: transfer_engine_t, name: Text<'_>, is_afresh: bool) -> segment_id_t {
    let open = || {
        let (instance, name) = (Instance::of(handle)?, name.get("segment's name")?);
        let engine = instance.engine();
        if name == engine.name() {
            return Ok(LOCAL_SEGMENT);
        }
        if is_afresh {
            engine.first_region(name)?;
        }
        engine.connect(name)?;
        instance.segments.id(name)
    };
    call(open).unwrap_or_else(|code| code)
}

/// Connects to a peer, and gives its id or a negative code.
#[unsafe(no_mangle)]
pub extern "C" fn openSegment(engine: transfer_engine_t, segment_name: Text<'_>) -> segment_id_t {
    open(engine, segment_name, false)
}

/// Looks the peer up again, and then works as `openSegment`.
#[unsafe(no_mangle)]
pub extern "C" fn openSegmentNoCache(
    engine: transfer_engine_t,
    segment_name: Text<'_>,
) -> segment_id_t {
    open(engine, segment_name, true)
}

/// Does nothing, as in Mooncake.
#[unsafe(no_mangle)]
pub extern "C" fn closeSegment(engine: transfer_engine_t, segment_id: segment_id_t) -> c_int {
    code(|| {
        let instance = Instance::of(engine)?;
        instance.segments.name(&instance.engine(), segment_id.into()).map(drop)
    })
}

/// Does nothing: the engine notices by itself when a peer or its memory has changed.
#[unsafe(no_mangle)]
pub extern "C" fn syncSegmentCache(engine: transfer_engine_t) -> c_int {
    code(|| Instance::of(engine).map(drop))
}

/// Does nothing: the engine notices by itself when a peer or its memory has changed.
#[unsafe(no_mangle)]
pub extern "C" fn removeLocalSegment(engine: transfer_engine_t, segment_name: Text<'_>) -> c_int {
    code(|| Instance::of(engine).and(segment_name.get("segment's name")).map(drop))
}

/// Does nothing, as in a Mooncake that has no EFA.
#[unsafe(no_mangle)]
pub extern "C" fn warmupEfaSegment(engine: transfer_engine_t, segment_name: Text<'_>) -> c_int {
    removeLocalSegment(engine, segment_name)
}
