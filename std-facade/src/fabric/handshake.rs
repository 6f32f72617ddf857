//! Mooncake's RDMA handshake, from both sides.

use super::{VERSION, shared, view::Profile};
use crate::{
    Config, Error, ErrorKind, Result, access,
    control::{client, malformed, parse},
    discovery::Contact,
    error::from_fault,
    node::Node,
    runtime::aside,
};
use kvferry_core::frame::control::Kind;
use kvferry_hal_rdma::{Address, Endpoint, Rdma, RdmaLane, Seat};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::ops::Range;

const THREAD_NAME: &str = "kvferry-rdma";
const MOONCAKE_PAIR_COUNT: u8 = 2;
const PAIR_NUMBERS: Range<u32> = 2..0xff_ffff;
/// A segment's name, a NIC's, and what lies between them.
const PATH_LEN_MAX: usize = 1024;

/// It lacks `ready_ack`, which spares the third message. That only holds back a target's own
/// requests, and no endpoint of ours carries requests both ways.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Message {
    local_nic_path: String,
    peer_nic_path: String,
    local_lid: u16,
    local_gid: String,
    qp_num: Vec<u32>,
    /// Empty, unless it is a refusal.
    reply_msg: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    kvferry: Option<Extension>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
struct Extension {
    version: u64,
    /// The target's.
    instance: u64,
    /// Random, so that a late packet of an earlier queue pair fits no later one. Mooncake's is 0.
    sequence: u32,
    mtu: u32,
    /// In a reply, its address and its key.
    seat: Option<(u64, u32)>,
}

/// The names of a rail's two ends.
pub(super) struct Paths {
    pub(super) ours: String,
    pub(super) theirs: String,
}

impl Message {
    fn new(paths: Paths, ours: Endpoint, extension: Option<Extension>) -> Self {
        Self {
            local_nic_path: paths.ours,
            peer_nic_path: paths.theirs,
            local_lid: ours.address.lid,
            local_gid: ours.address.gid.to_string(),
            qp_num: ours.queue_pairs,
            reply_msg: String::new(),
            kvferry: extension.map(|it| Extension { version: VERSION, mtu: ours.mtu, ..it }),
        }
    }

    /// Mooncake insists on its own number of queue pairs, which its refusal tells. It never sends on
    /// them, so the others can lead nowhere. If the path and the numbers were as last time, it would
    /// keep its old pairs, which take our first writes for repeats.
    fn suit_mooncake(&mut self, pair_count: usize, random: u32) {
        let nowhere = PAIR_NUMBERS.start + random % (PAIR_NUMBERS.end - PAIR_NUMBERS.start);
        self.qp_num.resize(pair_count, nowhere);
        if pair_count == 1 {
            self.local_nic_path = self.local_nic_path.replacen('#', &format!("#{random:x}."), 1);
        }
    }

    pub(super) fn endpoint(&self) -> Result<Endpoint> {
        if self.local_gid.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "RDMA needs Mooncake 0.3.11 or later"));
        }
        Ok(Endpoint {
            address: Address {
                gid: self.local_gid.parse().map_err(malformed)?,
                lid: self.local_lid,
            },
            queue_pairs: self.qp_num.clone(),
            mtu: self.kvferry.map_or(u32::MAX, |it| it.mtu),
        })
    }
}

/// The initiator's side. The outer error is the control port's, and the inner one this rail's.
pub(super) async fn offer(
    config: &Config,
    (peer, profile): (&Contact, &Profile),
    paths: Paths,
    mut lane: Box<RdmaLane>,
) -> Result<Result<Box<RdmaLane>>> {
    let random = (access::random()? >> u32::BITS).try_into().unwrap_or(0);
    let sequence = if profile.instance.is_some() { random } else { 0 };
    let extension =
        profile.instance.map(|instance| Extension { instance, sequence, ..Extension::default() });
    let mut request = Message::new(paths, lane.endpoint(), extension);
    if extension.is_none() {
        let count = config.rdma.mooncake_pair_count.unwrap_or(MOONCAKE_PAIR_COUNT);
        request.suit_mooncake(count.into(), random);
    }
    let ask = async |request: &Message| {
        client::ask::<Message>(config, peer, Kind::Connection, json!(request)).await
    };
    let (mut reply, _) = ask(&request).await?;
    if !reply.reply_msg.is_empty() && ![0, request.qp_num.len()].contains(&reply.qp_num.len()) {
        request.suit_mooncake(reply.qp_num.len(), random);
        (reply, _) = ask(&request).await?;
    }
    if !reply.reply_msg.is_empty() {
        return Ok(Err(Error::new(
            ErrorKind::Unreachable,
            format!("the peer says {:?}", reply.reply_msg),
        )));
    }
    let seat = reply.kvferry.and_then(|it| it.seat).map(|(address, key)| Seat { address, key });
    let connect = move || {
        lane.connect(&reply.endpoint()?, sequence, seat).map_err(from_fault)?;
        Ok(lane)
    };
    Ok(aside(THREAD_NAME, connect).await)
}

/// Has the kvferry engine of `instance` destroy its end of a rail.
pub(super) async fn leave(
    config: &Config,
    (peer, instance): (&Contact, u64),
    Paths { ours, theirs }: Paths,
) -> Result<()> {
    let kvferry = Some(Extension { version: VERSION, instance, ..Extension::default() });
    let request =
        Message { local_nic_path: ours, peer_nic_path: theirs, kvferry, ..Message::default() };
    client::ask::<Message>(config, peer, Kind::Connection, json!(request)).await.map(drop)
}

/// The target's side.
pub(crate) async fn answer(node: &Node, request: &[u8]) -> Result<Message> {
    let refuse = |error: Error| {
        log::info!("refused an RDMA handshake: {error}");
        Message { reply_msg: error.to_string(), ..Message::default() }
    };
    let request = parse(request)?;
    let nic = match find_nic(node, &request) {
        Ok(nic) => nic,
        Err(error) => return Ok(refuse(error)),
    };
    let shared = shared(&node.fabric)?.clone();
    let reply = aside(THREAD_NAME, move || accept(&shared.rdma, nic, request)).await;
    Ok(reply.unwrap_or_else(refuse))
}

/// Which of our NICs a request is for.
fn find_nic(node: &Node, request: &Message) -> Result<usize> {
    let (rdma, us) = (&shared(&node.fabric)?.rdma, &node.identity);
    let (name, device) = request.peer_nic_path.rsplit_once('@').unwrap_or_default();
    // Without a metadata service, peers may know us by any of our addresses.
    let is_misnamed = node.directory.is_some() && name != us.name;
    if is_misnamed
        || request.kvferry.is_some_and(|it| (it.version, it.instance) != (VERSION, us.instance))
    {
        return Err(Error::invalid("this handshake is meant for another engine"));
    }
    if request.local_nic_path.len().max(request.peer_nic_path.len()) > PATH_LEN_MAX {
        return Err(Error::invalid(format!("a NIC's path has at most {PATH_LEN_MAX} bytes")));
    }
    let nic = rdma.nics().iter().position(|nic| nic.0 == device);
    nic.ok_or_else(|| Error::invalid(format!("this engine has no NIC {device:?}")))
}

fn accept(rdma: &Rdma, nic: usize, request: Message) -> Result<Message> {
    if request.kvferry.is_some() && request.qp_num.is_empty() {
        rdma.see_off(nic, &request.local_nic_path);
        return Ok(Message::default());
    }
    let sequence = request.kvferry.map_or(0, |it| it.sequence);
    let (ours, seat) = rdma
        .accept(nic, &request.local_nic_path, &request.endpoint()?, sequence)
        .map_err(from_fault)?;
    let extension =
        request.kvferry.map(|it| Extension { seat: Some((seat.address, seat.key)), ..it });
    Ok(Message::new(
        Paths { ours: request.peer_nic_path, theirs: request.local_nic_path },
        ours,
        extension,
    ))
}
