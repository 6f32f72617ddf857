//! Serving one connection.

use super::{saver::Saver, shared_core::SharedCore};
use crate::{
    election::CoreAccess,
    master::{Action, ConnectionId},
    protocol::{Refusal, Reply, Request, encoder},
};
use kvferry::internal::{Channel, as_long_as, within};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// A client whose idle connection is closed opens another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Tells the core when it is dropped.
pub(super) struct ServedConnection {
    shared_core: Arc<SharedCore>,
    saver: Arc<Saver>,
    id: ConnectionId,
    is_holder: bool,
    /// Whether the reply to its request is to come as an order.
    is_waiting: bool,
}

impl ServedConnection {
    pub(super) fn open((shared_core, saver): (Arc<SharedCore>, Arc<Saver>)) -> Self {
        Self {
            id: shared_core.open_connection(),
            shared_core,
            saver,
            is_holder: false,
            is_waiting: false,
        }
    }

    pub(super) async fn serve(mut self, mut channel: Channel) {
        while self.step(&mut channel).await.is_some() {}
        // Before the channel closes, since a holder takes that as the sign that it has left.
        drop(self);
    }

    /// Answers one request or passes on some orders. `None` ends the connection.
    async fn step(&mut self, channel: &mut Channel) -> Option<()> {
        let request = match self.is_holder || self.is_waiting {
            false => Some(within(IDLE_TIMEOUT, channel.receive()).await?),
            true => self.while_actions(<[Action]>::is_empty, channel.receive()).await,
        };
        let Some(request) = request else { return self.perform_actions(channel).await };
        let request: Request<'_> = minicbor::decode(request.ok()?).ok()?;
        let has_reply = request.has_reply();
        let reply = self.shared_core.with_core(|core, now| {
            let reply = core.handle(now, self.id, request);
            self.saver.review(core);
            reply
        });
        self.is_waiting = has_reply && reply.is_none();
        let Some(reply) = reply else { return Some(()) };
        if let Reply::Mounted(grant) = &reply {
            self.is_holder = true;
            // It is for the master to give a holder up, and not for the kernel.
            channel.expect_delivery_within(grant.timeout.saturating_mul(2)).ok()?;
        }
        send(channel, &reply).await
    }

    async fn perform_actions(&mut self, channel: &mut Channel) -> Option<()> {
        for action in self.shared_core.take_actions(self.id) {
            let Action::Send(reply) = action else { return None };
            self.is_waiting &= reply == Reply::Waiting;
            // A frozen holder takes nothing, and its connection must still close.
            let stays_open = |actions: &[Action]| !actions.contains(&Action::Close);
            self.while_actions(stays_open, send(channel, &reply)).await??;
        }
        Some(())
    }

    async fn while_actions<T>(
        &self,
        look: fn(&[Action]) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        as_long_as(
            Instant::now() + CENTURY,
            |waker| self.shared_core.watch(self.id, waker, look),
            work,
        )
        .await
    }
}

async fn send(channel: &mut Channel, reply: &Reply) -> Option<()> {
    match channel.send(encoder(reply)).await {
        Err(error) if error.kind() == kvferry::ErrorKind::InvalidInput => {
            let refusal = Reply::Refused(Refusal::Invalid(error.to_string()));
            channel.send(encoder(&refusal)).await.ok().and(None)
        }
        result => result.ok(),
    }
}

impl Drop for ServedConnection {
    fn drop(&mut self) {
        self.shared_core.close_connection(self.id);
    }
}
