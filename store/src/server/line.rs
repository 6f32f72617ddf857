//! Serving one connection.

use super::{hall::Hall, saver::Saver};
use crate::{
    candidate::Seat,
    master::{LineId, Order},
    protocol::{Refusal, Reply, Request, encoder},
};
use kvferry::internal::{Channel, as_long_as, within};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// A client whose idle line is closed opens another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Tells the office when it is dropped.
pub(super) struct Line {
    hall: Arc<Hall>,
    saver: Arc<Saver>,
    id: LineId,
    is_holders: bool,
    /// Whether the reply to its request is to come as an order.
    is_waiting: bool,
}

impl Line {
    pub(super) fn open((hall, saver): (Arc<Hall>, Arc<Saver>)) -> Self {
        Self { id: hall.open_line(), hall, saver, is_holders: false, is_waiting: false }
    }

    pub(super) async fn serve(mut self, mut channel: Channel) {
        while self.step(&mut channel).await.is_some() {}
        // Before the channel closes, since a holder takes that as the sign that it has left.
        drop(self);
    }

    /// Answers one request or passes on some orders. `None` ends the line.
    async fn step(&mut self, channel: &mut Channel) -> Option<()> {
        let request = match self.is_holders || self.is_waiting {
            false => Some(within(IDLE_TIMEOUT, channel.receive()).await?),
            true => self.while_orders(<[Order]>::is_empty, channel.receive()).await,
        };
        let Some(request) = request else { return self.obey(channel).await };
        let request: Request<'_> = minicbor::decode(request.ok()?).ok()?;
        let has_reply = request.has_reply();
        let reply = self.hall.tell(|office, now| {
            let reply = office.handle(now, self.id, request);
            self.saver.review(office);
            reply
        });
        self.is_waiting = has_reply && reply.is_none();
        let Some(reply) = reply else { return Some(()) };
        if let Reply::Mounted(admission) = &reply {
            self.is_holders = true;
            // It is for the master to give a holder up, and not for the kernel.
            channel.expect_delivery_within(admission.timeout.saturating_mul(2)).ok()?;
        }
        send(channel, &reply).await
    }

    async fn obey(&mut self, channel: &mut Channel) -> Option<()> {
        for order in self.hall.take_orders(self.id) {
            let Order::Send(reply) = order else { return None };
            self.is_waiting &= reply == Reply::Waiting;
            // A frozen holder takes nothing, and its line must still close.
            let stays_open = |orders: &[Order]| !orders.contains(&Order::Close);
            self.while_orders(stays_open, send(channel, &reply)).await??;
        }
        Some(())
    }

    async fn while_orders<T>(
        &self,
        look: fn(&[Order]) -> bool,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        as_long_as(Instant::now() + CENTURY, |waker| self.hall.watch(self.id, waker, look), work)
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

impl Drop for Line {
    fn drop(&mut self) {
        self.hall.close_line(self.id);
    }
}
