//! The messages of a session, the control connection of each pair of a HIXL client and server.
//!
//! HIXL tells a target nothing, and lets it stop nothing. So the initiator asks before each batch,
//! and says when that is over. Between batches, the target may end the session by closing its end.

use super::npu::{Link, Npu};
use kvferry_hal::{Error, Result};
use kvferry_os::channel::{Channel, Service};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::time::Duration;

pub(super) const SERVICE: Service =
    Service { name: "NPU", mark: *b"kvfnpu", version: 1, message_len_max: 4096 };

/// The longest that a batch may take, which is also Mooncake's default.
pub(super) const BATCH_TIMEOUT_MAX: Duration = Duration::from_secs(10);
/// How long a HIXL client is given to connect.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A start and a length.
pub(super) type Range = (u64, u64);
/// The address of a fencing word, and the value that it must have.
pub(super) type Token = (u64, u64);

/// The initiator's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Open {
    /// The engine that it is meant for.
    pub(super) instance: u64,
    pub(super) link: Link,
    pub(super) npu: Npu,
    /// Memory of the target's that the server must have.
    pub(super) wanted: Range,
    /// A token shows that `wanted` is in a store's segment.
    pub(super) token: Option<Token>,
}

/// The answer to [`Open`].
#[derive(Serialize, Deserialize)]
pub(super) enum Opened {
    /// A server listens at `port`, for this initiator alone.
    Listening { npu: Npu, port: u16, probe_page: u64 },
    /// The link is not for `range` of the target's memory. There is a `cause` if that is a fault.
    Declined { range: Range, cause: Option<String> },
}

/// Each is answered with whether the batch's fencing token is current, or true if it has none.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// A batch is to start, and will be over within `timeout`. Whatever the answer, `End` follows.
    Begin { is_write: bool, token: Option<Token>, timeout: Duration },
    /// The batch touches no memory any more, and has moved `len` bytes.
    End { len: u64 },
}

pub(super) async fn send(channel: &mut Channel, message: &impl Serialize) -> Result<()> {
    channel.send(|bytes| postcard::to_extend(message, bytes).expect("a vector takes it")).await
}

pub(super) async fn receive<T: DeserializeOwned>(channel: &mut Channel) -> Result<T> {
    postcard::from_bytes(channel.receive().await?).map_err(Error::malformed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let npu = || Npu {
            boot_id: "b".into(),
            pid_namespace: Some(2),
            physical_id: 3,
            super_pod: Some((4, 5)),
            address: Some([6, 7, 8, 9].into()),
        };
        let messages = (
            Open { instance: 1, link: Link::Roce, npu: npu(), wanted: (2, 3), token: Some((4, 5)) },
            Opened::Listening { npu: npu(), port: 6, probe_page: 7 },
            Opened::Declined { range: (8, 9), cause: None },
            Request::Begin { is_write: true, token: None, timeout: Duration::new(2, 3) },
            Request::End { len: 4 },
        );
        let npu = [1, b'b', 1, 2, 3, 1, 4, 5, 1, 0, 6, 7, 8, 9];
        let parts = [
            &[1, 1][..],
            &npu,
            &[2, 3, 1, 4, 5, 0],
            &npu,
            &[6, 7, 1, 8, 9, 0, 0, 1, 0, 2, 3, 1, 4],
        ];
        assert_eq!(postcard::to_allocvec(&messages).unwrap(), parts.concat());
    }
}
