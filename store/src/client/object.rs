//! What the master tells of an object.

use crate::{
    Result,
    protocol::{Place, Placed, Placement},
};
use kvferry::RemoteAddr;

/// An object's length and places.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Object {
    /// Its bytes.
    pub len: u64,
    /// Each in another segment.
    pub replicas: Vec<Location>,
}

/// Where one copy of an object is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The name of the segment.
    pub segment: String,
    /// The name of its holder's engine.
    pub engine: String,
    /// Where it starts there. Only in a pool with no long enough hole does it go on elsewhere.
    pub address: RemoteAddr,
}

impl Object {
    pub(crate) fn all_of(Placement { holders, objects, .. }: Placement) -> Vec<Result<Self>> {
        let locate = |(holder, place): (usize, &Place)| {
            let holder = &holders[holder];
            let (segment, engine) = (holder.segment.clone(), holder.engine.clone());
            Location { segment, engine, address: RemoteAddr(place.start()) }
        };
        let describe =
            |it: Placed| Self { len: it.len, replicas: it.places().map(locate).collect() };
        objects.into_iter().map(|object| Ok(describe(object?))).collect()
    }
}
