//! A line over TCP.

use super::{Waits, remote};
use crate::{Result, host::Wire};
use kvferry::internal::{Channel, within};
use std::time::Duration;

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Socket {
    pub(super) channel: Channel,
    pub(super) waits: Waits,
}

impl Wire for Socket {
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, timeout: Duration) -> Result<()> {
        self.waits.in_time(timeout, "it", self.channel.send(encode))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>> {
        let message = self.waits.run(within(timeout, self.channel.receive()))?;
        message.transpose().map_err(|error| remote(&error))
    }

    fn expect_delivery_within(&self, timeout: Duration) -> Result<()> {
        Ok(self.channel.expect_delivery_within(timeout)?)
    }

    fn finish(mut self: Box<Self>, encode: &dyn Fn(Vec<u8>) -> Vec<u8>) {
        let goodbye = async {
            if self.channel.send(encode).await.is_ok() {
                self.channel.finish().await;
            }
        };
        // Our own waits are closed by now.
        let _ = Waits::new(None).map(|it| it.run(within(GOODBYE_TIMEOUT, goodbye)));
    }
}
