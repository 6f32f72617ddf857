//! *Put sessions*: puts whose objects are written in many calls, and end one by one.
//!
//! To end some objects, the client has them *split* off as an ordinary put of another connection.
//! The session's fencing token still reaches their space, so the session keeps its references to
//! their replicas until it ends itself.

use super::State;
use crate::{
    master::ConnectionId,
    protocol::{Outcome, Refusal, Stamp},
};

impl State {
    pub(super) fn split(
        &mut self,
        connection: ConnectionId,
        session: Stamp,
        positions: &[u32],
    ) -> Outcome<()> {
        self.begin_placement(connection)?;
        let put =
            self.operations.split(session, positions, connection, self.now).ok_or(Refusal::Lost)?;
        put.replicas.iter().for_each(|&replica| self.pool.acquire(replica));
        Ok(())
    }
}
