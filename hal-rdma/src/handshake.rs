//! Mooncake's RDMA handshake, from both sides.

use crate::{
    Shared, VERSION,
    descriptor::PeerNics,
    fencing::HazardSlot,
    nic::{Address, Port},
    queue_pair::Endpoint,
    rail::RailQueue,
};
use kvferry_core::rdma::rails::Rail;
use kvferry_hal::{Control, Error, ErrorKind, Lookup, Reply, Result, Value};
use kvferry_os::{access, executor::spawn_blocking};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::{ops::Range, sync::Arc};

const THREAD_NAME: &str = "kvferry-rdma";
const PAIR_NUMBERS: Range<u32> = 2..0xff_ffff;
/// A segment's name, a NIC's, and what lies between them.
const PATH_LEN_MAX: usize = 1024;

/// A request or a reply. It lacks Mooncake's `ready_ack`, which spares the third message.
/// That message only holds back a target's own requests, and no endpoint of ours carries
/// requests both ways.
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
    /// The target's random number.
    instance: u64,
    /// Random, so that a late packet of an earlier queue pair fits no later one. Mooncake's is 0.
    sequence: u32,
    mtu: u32,
    /// In a reply, the address and the key of the hazard slot.
    // Released peers know it by this key.
    #[serde(rename = "seat")]
    hazard: Option<(u64, u32)>,
}

/// The names of a rail's two ends.
pub(crate) struct Paths {
    pub(crate) ours: String,
    pub(crate) theirs: String,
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

    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        if self.local_gid.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "RDMA needs Mooncake 0.3.11 or later"));
        }
        Ok(Endpoint {
            address: Address {
                gid: self.local_gid.parse().map_err(Error::malformed)?,
                lid: self.local_lid,
            },
            queue_pairs: self.qp_num.clone(),
            mtu: self.kvferry.map_or(u32::MAX, |it| it.mtu),
        })
    }
}

/// The initiator's side, which opens `rail` from our `port`. Also gives where the peer was found.
/// The outer error is the control port's, and the inner one this rail's.
pub(crate) async fn offer(
    shared: &Shared,
    (control, peer): (&dyn Control, &PeerNics),
    paths: Paths,
    (rail, port): (Rail, Port),
) -> Result<Result<Reply<Box<RailQueue>>>> {
    let random = (access::random()? >> u32::BITS).try_into().unwrap_or(0);
    let sequence = if peer.instance.is_some() { random } else { 0 };
    let extension =
        peer.instance.map(|instance| Extension { instance, sequence, ..Extension::default() });
    let ours = Endpoint { address: port.address, queue_pairs: Vec::new(), mtu: port.mtu };
    let (mut request, nic) = (Message::new(paths, ours, extension), &shared.nics[rail.local]);
    let mut pair_count = usize::from(shared.settings.pair_count);
    // A queue pair that we lack does no harm, since Mooncake posts no request on a rail of ours.
    let nowhere = PAIR_NUMBERS.start + random % (PAIR_NUMBERS.end - PAIR_NUMBERS.start);
    if extension.is_some() {
        pair_count = pair_count.max(port.link_count);
    } else {
        // A first handshake names only that pair. The reply gives the count of pairs that Mooncake
        // insists on. And Mooncake drops the pairs of an earlier rail, which it would keep if our
        // numbers were as last time, and which would take our first writes for repeats.
        request.qp_num = vec![nowhere; pair_count];
        let told_count = ask(control, Lookup::Recent, &request).await?.body.qp_num.len();
        pair_count = if told_count > 0 { told_count } else { pair_count };
    }
    let mut queue = match RailQueue::new((nic, port), shared.memory.clone(), rail, pair_count) {
        Ok(queue) => Box::new(queue),
        Err(fault) => return Ok(Err(fault.into())),
    };
    request.qp_num = queue.pair_numbers();
    if extension.is_none() {
        request.qp_num.resize(pair_count, nowhere);
    }
    let Reply { body: reply, control } = ask(control, Lookup::Recent, &request).await?;
    if !reply.reply_msg.is_empty() {
        let cause = format!("the peer says {:?}", reply.reply_msg);
        return Ok(Err(Error::new(ErrorKind::Unreachable, cause)));
    }
    let hazard = reply.kvferry.and_then(|it| it.hazard);
    let hazard = hazard.map(|(address, key)| HazardSlot { address, key });
    let connect = move || {
        queue.connect(&reply.endpoint()?, sequence, hazard)?;
        Ok(Reply { body: queue, control })
    };
    Ok(spawn_blocking(THREAD_NAME, connect).await)
}

/// Has the kvferry engine of `instance` destroy its end of a rail.
pub(crate) async fn disconnect(control: &dyn Control, instance: u64, paths: Paths) -> Result<()> {
    let request = Message {
        local_nic_path: paths.ours,
        peer_nic_path: paths.theirs,
        kvferry: Some(Extension { version: VERSION, instance, ..Extension::default() }),
        ..Message::default()
    };
    ask(control, Lookup::Never, &request).await.map(drop)
}

async fn ask(control: &dyn Control, lookup: Lookup, request: &Message) -> Result<Reply<Message>> {
    let Reply { body, control } = control.handshake(lookup, json!(request)).await?;
    Ok(Reply { body: Message::deserialize(body).map_err(Error::malformed)?, control })
}

/// The target's side of the handshake.
pub(crate) async fn answer(shared: &Arc<Shared>, request: &Value) -> Result<Value> {
    let request = Message::deserialize(request).map_err(Error::malformed)?;
    let reply = match find_nic(shared, &request) {
        Ok(nic) => {
            let shared = shared.clone();
            spawn_blocking(THREAD_NAME, move || accept(&shared, nic, request)).await
        }
        Err(error) => Err(error),
    };
    Ok(json!(reply.unwrap_or_else(|error| {
        log::info!("refused an RDMA handshake: {error}");
        Message { reply_msg: error.to_string(), ..Message::default() }
    })))
}

/// Which of our NICs a request is for.
fn find_nic(Shared { engine, nics, .. }: &Shared, request: &Message) -> Result<usize> {
    let (name, device) = request.peer_nic_path.rsplit_once('@').unwrap_or_default();
    // Without a metadata service, peers may know us by any of our addresses.
    let is_misnamed = engine.is_listed && name != engine.name;
    if is_misnamed
        || request.kvferry.is_some_and(|it| (it.version, it.instance) != (VERSION, engine.instance))
    {
        return Err(Error::invalid("this handshake is meant for another engine"));
    }
    if request.local_nic_path.len().max(request.peer_nic_path.len()) > PATH_LEN_MAX {
        return Err(Error::invalid(format!("a NIC's path has at most {PATH_LEN_MAX} bytes")));
    }
    let nic = nics.iter().position(|nic| nic.name == device);
    nic.ok_or_else(|| Error::invalid(format!("this engine has no NIC {device:?}")))
}

fn accept(Shared { target, .. }: &Shared, nic: usize, request: Message) -> Result<Message> {
    if request.kvferry.is_some() && request.qp_num.is_empty() {
        target.disconnect(nic, &request.local_nic_path);
        return Ok(Message::default());
    }
    let sequence = request.kvferry.map_or(0, |it| it.sequence);
    let (ours, slot) =
        target.accept(nic, &request.local_nic_path, &request.endpoint()?, sequence)?;
    let extension =
        request.kvferry.map(|it| Extension { hazard: Some((slot.address, slot.key)), ..it });
    let paths = Paths { ours: request.peer_nic_path, theirs: request.local_nic_path };
    Ok(Message::new(paths, ours, extension))
}
