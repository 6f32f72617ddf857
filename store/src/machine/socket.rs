//! A connection over TCP.

use super::{Blocker, remote};
use crate::{Result, host::Connection};
use kvferry::internal::{Channel, within};
use std::time::Duration;

const FINISH_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Socket {
    pub(super) channel: Channel,
    pub(super) blocker: Blocker,
}

impl Connection for Socket {
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, timeout: Duration) -> Result<()> {
        self.blocker.in_time(timeout, "it", self.channel.send(encode))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>> {
        let message = self.blocker.run(within(timeout, self.channel.receive()))?;
        message.transpose().map_err(|error| remote(&error))
    }

    fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        Ok(self.channel.expect_delivery_within(timeout)?)
    }

    fn finish(mut self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>) {
        let finish = async {
            if self.channel.send(encode).await.is_ok() {
                self.channel.finish().await;
            }
        };
        // Our own waits are closed by now.
        let _ = Blocker::new(None).map(|it| it.run(within(FINISH_TIMEOUT, finish)));
    }
}
