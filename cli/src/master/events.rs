//! Telling cache-aware routers which keys the pool has, in Mooncake's format.
//!
//! Messages are numbered. Wherever events are lost, in the master's queue or on the way to a slow
//! subscriber, numbers are left out, and so a subscriber knows that it has missed some.

use super::zmtp::{self, Message};
use crate::{
    daemon::{self, Daemon},
    gflags::SWITCH,
};
use anyhow::{Context, Result};
use clap::{ArgAction::Set, builder::BoolishValueParser};
use kvferry_os::access::Access;
use kvferry_store::{Master, internal::Event};
use serde_json::{Value, json};
use std::{
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};
use tokio::{sync::broadcast, task::yield_now, time::sleep};

const POLL_PERIOD: Duration = Duration::from_millis(5);
/// A message takes no more events once it has this many, or this many bytes of keys.
const EVENT_COUNT_MAX: usize = 64;
const KEYS_LEN_MAX: usize = 32 << 10;
/// A subscriber that is this many messages behind misses the oldest.
const BACKLOG_COUNT_MAX: usize = 2048;

#[derive(clap::Args, Clone)]
#[command(rename_all = "snake_case", next_help_heading = "Events for cache-aware routers")]
pub(super) struct Flags {
    /// Publish which keys come and go, on a ZeroMQ PUB socket
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = false)]
    enable_kv_events: bool,

    /// Where that socket listens, such as tcp://0.0.0.0:5557
    #[arg(long, value_name = "URL")]
    kv_events_bind_endpoint: Option<String>,

    /// What events call this pool
    #[arg(long, value_name = "NAME", default_value = "kvferry")]
    kv_events_backend_id: String,

    /// Each event's model_name
    #[arg(long, value_name = "NAME")]
    kv_events_model_name: Option<String>,

    /// Each event's additional_salt
    #[arg(long, value_name = "TEXT")]
    kv_events_additional_salt: Option<String>,

    /// Each event's lora_name
    #[arg(long, value_name = "NAME")]
    kv_events_lora_name: Option<String>,

    /// Each event's block_size
    #[arg(long, value_name = "TOKENS")]
    kv_events_block_size: Option<u32>,

    /// Each event's dp_rank
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    kv_events_dp_rank: u32,

    /// Also give each event the fields that vLLM's own events have
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = true)]
    kv_events_emit_legacy_compat: bool,

    /// Give each event its key; otherwise only keys that are numbers have events
    #[arg(long, value_name = SWITCH, action = Set, value_parser = BoolishValueParser::new())]
    #[arg(default_value_t = true)]
    kv_events_emit_object_key: bool,

    /// How many events may wait to be published, within 64 MiB; 0 for any number
    #[arg(long, value_name = "COUNT", default_value_t = 65536)]
    kv_events_queue_capacity: usize,
}

/// What `/kv_events/status` shows.
#[derive(Default)]
pub(super) struct Counts {
    is_enabled: bool,
    batches: AtomicU64,
    events: AtomicU64,
    dropped: AtomicU64,
    unparsed: AtomicU64,
}

struct Publisher {
    flags: Flags,
    counts: Arc<Counts>,
    subscribers: broadcast::Sender<Message>,
    /// The number of the latest message.
    sequence: u64,
    term: Option<u64>,
}

impl Flags {
    /// How many events the master is to queue.
    pub(super) fn event_count_max(&self) -> usize {
        match self.kv_events_queue_capacity {
            _ if !self.enable_kv_events => 0,
            0 => usize::MAX,
            count => count,
        }
    }

    /// Starts to publish, if the flags ask for it. Returns the counts, and where the socket
    /// listens.
    pub(super) fn publish(
        &self,
        daemon: &Daemon,
        master: Arc<Master>,
        access: Access,
    ) -> Result<(Arc<Counts>, Option<SocketAddr>)> {
        let counts = Arc::new(Counts { is_enabled: self.enable_kv_events, ..Counts::default() });
        if !self.enable_kv_events {
            return Ok((counts, None));
        }
        let endpoint = self
            .kv_events_bind_endpoint
            .as_deref()
            .and_then(|it| it.strip_prefix("tcp://")?.rsplit_once(':'));
        let endpoint = endpoint.and_then(|(host, port)| {
            Some((if host == "*" { "0.0.0.0" } else { host }, port.parse().ok()?))
        });
        let (host, port) = endpoint
            .context("--enable_kv_events needs --kv_events_bind_endpoint=tcp://HOST:PORT")?;
        let listener = TcpListener::bind(daemon::address(host, port)?)
            .with_context(|| daemon::cannot_listen(host, port))?;
        listener.set_nonblocking(true)?;
        let (address, subscribers) =
            (listener.local_addr()?, broadcast::Sender::new(BACKLOG_COUNT_MAX));
        daemon.spawn(zmtp::serve(listener, access, subscribers.clone()));
        let publisher = Publisher {
            flags: self.clone(),
            counts: counts.clone(),
            subscribers,
            sequence: 0,
            term: None,
        };
        daemon.spawn(publisher.run(master));
        Ok((counts, Some(address)))
    }
}

impl Counts {
    pub(super) fn to_json(&self) -> Value {
        json!({
            "enabled": self.is_enabled,
            "published_batches": self.batches.load(Relaxed),
            "published_events": self.events.load(Relaxed),
            "dropped_events": self.dropped.load(Relaxed),
            "skipped_unparsed_keys": self.unparsed.load(Relaxed),
        })
    }
}

impl Publisher {
    async fn run(mut self, master: Arc<Master>) {
        loop {
            sleep(POLL_PERIOD).await;
            let Some(mut taken) = master.take_events() else { continue };
            let is_new_term = self.term.replace(taken.term).is_some_and(|it| it != taken.term);
            self.sequence += taken.dropped_count + u64::from(is_new_term);
            self.counts.dropped.fetch_add(taken.dropped_count, Relaxed);
            while !taken.events.is_empty() {
                let (mut batch, mut len) = (Vec::new(), 0);
                while batch.len() < EVENT_COUNT_MAX
                    && len < KEYS_LEN_MAX
                    && let Some(event) = taken.events.pop_front()
                {
                    len += event.key().len() + event.group().len();
                    batch.push(event);
                }
                self.send(&batch);
                yield_now().await;
            }
        }
    }

    fn send(&mut self, batch: &[Event]) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let time = time.try_into().unwrap_or(u64::MAX);
        let events: Vec<_> = batch.iter().filter_map(|event| self.describe(event, time)).collect();
        if events.is_empty() {
            return;
        }
        self.sequence += 1;
        self.counts.batches.fetch_add(1, Relaxed);
        let payload = rmp_serde::to_vec(&(time, events, self.flags.kv_events_dp_rank));
        let frames =
            [&[][..], &self.sequence.to_be_bytes(), &payload.expect("a vector takes any value")];
        // This fails only while nobody subscribes.
        let _ = self.subscribers.send(zmtp::message(&frames));
    }

    /// `None` for an event that could not name its object.
    fn describe(&self, event: &Event, time: u64) -> Option<Value> {
        let (flags, key) = (&self.flags, String::from_utf8_lossy(event.key()));
        let hash = match key.strip_prefix("0x").or(key.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => key.parse().ok(),
        };
        self.counts.unparsed.fetch_add(hash.is_none().into(), Relaxed);
        if hash.is_none() && !flags.kv_events_emit_object_key {
            return None;
        }
        let unless_empty = |text: &Option<String>| text.clone().filter(|it| !it.is_empty());
        let mut fields = json!({
            "event_id": self.counts.events.fetch_add(1, Relaxed) + 1,
            "timestamp": time,
            "event_type": if event.is_stored { "stored" } else { "removed" },
            "model_name": unless_empty(&flags.kv_events_model_name),
            "block_size": flags.kv_events_block_size.filter(|&size| size > 0),
            "additional_salt": unless_empty(&flags.kv_events_additional_salt),
            "lora_name": unless_empty(&flags.kv_events_lora_name),
            "tenant_id": event.tenant(),
            "backend_id": flags.kv_events_backend_id,
            // Routers forget a key at its removal from any medium, so a move to a disk has no
            // event.
            "medium": "cpu",
            "dp_rank": flags.kv_events_dp_rank,
            "group_id": Some(String::from_utf8_lossy(event.group())).filter(|it| !it.is_empty()),
            "seq_hashes": hash.as_slice(),
            "base_block_idx": event.is_stored.then_some(0),
        });
        if flags.kv_events_emit_object_key {
            fields["object_key"] = key.into();
        }
        if event.is_stored {
            ["parent_hash", "token_ids"].into_iter().for_each(|name| fields[name] = Value::Null);
        }
        if flags.kv_events_emit_legacy_compat {
            fields["type"] = if event.is_stored { "BlockStored" } else { "BlockRemoved" }.into();
            fields["block_hashes"] = hash.map(u64::cast_signed).as_slice().into();
            if event.is_stored {
                fields["parent_block_hash"] = Value::Null;
            }
        }
        Some(fields)
    }
}
