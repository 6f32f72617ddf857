//! What the sidecar offers, and all that it can say.

use core::{fmt::Write, net::SocketAddr};
use heapless::{String, Vec};
use kvferry_core::{
    address::Span,
    frame::{
        STATUS_LEN,
        control::{FRAME_LEN_MAX_DEFAULT, Kind, PREFIX_LEN, Prefix},
        mooncake::Status,
    },
};
use kvferry_hal::{Fault, FaultKind};

const BODY_LEN_MAX: usize = 512;
const TOO_LONG: Fault = Fault::new(FaultKind::Exhausted, "a reply does not fit its buffer");

type Frame = Vec<u8, { PREFIX_LEN + BODY_LEN_MAX }>;

pub(crate) struct Service {
    pub(crate) region: Span,
    pub(crate) acceptance: [u8; STATUS_LEN],
    pub(crate) refusal: [u8; STATUS_LEN],
    /// By the kind of their requests.
    replies: [Frame; 4],
}

impl Service {
    pub(crate) fn new(control: SocketAddr, data: SocketAddr, region: Span) -> Result<Self, Fault> {
        let (host, port, Span { start, len }) = (data.ip(), data.port(), region);
        let mut descriptor = String::<BODY_LEN_MAX>::new();
        write!(
            descriptor,
            r#"{{"name":"{control}","protocol":"tcp","tcp_proto_version":2,
"tcp_data_host":"{host}","tcp_data_port":{port},
"buffers":[{{"name":"{control}","addr":{start},"length":{len}}}]}}"#
        )
        .or(Err(TOO_LONG))?;
        Ok(Self {
            region,
            acceptance: Status::Ok.encode(),
            refusal: Status::Refused.encode(),
            replies: [
                frame(Kind::Connection, r#"{"reply_msg":"this sidecar has no RDMA"}"#)?,
                frame(Kind::Metadata, &descriptor)?,
                // An empty message says that the notification is refused.
                frame(Kind::Notify, r#"{"name":"","notify_msg":""}"#)?,
                frame(Kind::Probe, r#"{"status":"success"}"#)?,
            ],
        })
    }

    pub(crate) fn reply_to(&self, kind: Kind) -> &[u8] {
        &self.replies[kind as usize]
    }
}

fn frame(kind: Kind, body: &str) -> Result<Frame, Fault> {
    let prefix = Prefix { kind, body_len: body.len() as u64 };
    let prefix = prefix.encode(FRAME_LEN_MAX_DEFAULT).or(Err(TOO_LONG))?;
    Ok(prefix.into_iter().chain(body.bytes()).collect())
}
