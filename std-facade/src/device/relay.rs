//! Serving a request on a TCP connection that names device memory, in whichever dialect.

use super::{
    pending::Pending,
    slot::{Packer, SLOT_LEN, Slot, Stock},
    threads::Batch,
};
use crate::{Direction, Error, ErrorKind, Result, Span, memory::Exposed, node::Node, runtime};
use kvferry_hal::{Fault, FaultKind, Memory, Region};
use kvferry_hal_tcp::{Expiry, Session};
use std::{collections::VecDeque, sync::Arc};

/// Requests are served one by one, and have about a slot's length. Cut into parts, they keep the
/// device and the socket busy together.
const PART_LEN_MAX: u64 = SLOT_LEN / 4;

#[derive(Default)]
pub(crate) struct Relay {
    /// `None` for a read.
    expiry: Option<Expiry>,
    /// What is left of the request.
    spans: VecDeque<(Span, Arc<Region>)>,
    /// The part that the session is moving, or whose copy waits for an extension.
    on_socket: Option<Part>,
    /// Oldest first.
    on_device: VecDeque<(Pending<()>, Part)>,
}

struct Part {
    /// What the socket moves: places in the slot, or else the regions' own memory.
    spans: Vec<Span>,
    staged: Option<(Arc<Stock>, Arc<Slot>, Batch)>,
}

impl Relay {
    /// Gives `session`, which has asked for it, its next piece of work.
    pub(crate) async fn step(&mut self, node: &Node, session: &mut Session<Exposed>) {
        if let Some((direction, spans)) = session.take_request() {
            let expiry = (direction == Direction::Write).then(|| session.expiry());
            *self = Self { expiry, spans: spans.into(), ..Self::default() };
        }
        let timeout = node.config.timeout;
        let stuck = || Err(Error::new(ErrorKind::Device, "a copy is stuck in the device"));
        let next = runtime::within(timeout, self.next(node)).await.unwrap_or_else(stuck);
        match next {
            // SAFETY: the part is kept until the session asks again, and so is its slot. The session
            // holds the regions of the rest.
            Ok(Some(part)) => return unsafe { session.relay(&self.on_socket.insert(part).spans) },
            Ok(None) => session.conclude(Ok(())),
            Err(error) if error.kind() == ErrorKind::TimedOut && self.on_socket.is_some() => {
                return session.await_extension();
            }
            Err(error) if error.kind() == ErrorKind::Refused => {
                session.conclude(Err(Fault::MEMORY_GONE))
            }
            Err(error) => {
                node.refusals.warn(format_args!("failed a peer's request: {error}"));
                session.conclude(Err(Fault::new(FaultKind::Device, "the device failed")));
            }
        }
        *self = Self::default();
    }

    /// `None` when all of the request is in its destination.
    async fn next(&mut self, node: &Node) -> Result<Option<Part>> {
        let moved = self.on_socket.take();
        if self.expiry.is_some() {
            moved.into_iter().for_each(|part| self.copy(part));
            loop {
                if let Some(part) = self.cut(node).await? {
                    return Ok(Some(part));
                }
                if self.oldest().await?.is_none() {
                    return Ok(None);
                }
            }
        }
        drop(moved);
        while let Some(part) = self.cut(node).await? {
            self.copy(part);
        }
        self.oldest().await
    }

    async fn oldest(&mut self) -> Result<Option<Part>> {
        let Some((copy, part)) = self.on_device.pop_front() else { return Ok(None) };
        if let Err(error) = copy.get().await {
            // If it has only expired, the next step copies it again.
            self.on_socket = Some(part);
            return Err(error);
        }
        Ok(Some(part))
    }

    fn copy(&mut self, part: Part) {
        let copy = match &part.staged {
            Some((stock, slot, batch)) => {
                let kind = slot.copy_kind(&stock.device, self.expiry.is_some());
                // SAFETY: `cut` paired places in the slot with ranges of the batch's regions.
                unsafe { stock.device.copy(kind, batch.clone(), slot.clone()) }
            }
            None => Pending::ready(Ok(())),
        };
        self.on_device.push_back((copy, part));
    }

    /// The next spans that lie in one kind of memory. `None` if none is left, or no slot.
    async fn cut(&mut self, node: &Node) -> Result<Option<Part>> {
        let Some(memory) = self.spans.front().map(|it| it.1.memory) else { return Ok(None) };
        let Memory::Device(index) = memory else {
            let spans = std::iter::from_fn(|| self.spans.pop_front_if(|it| it.1.memory == memory));
            return Ok(Some(Part { spans: spans.map(|it| it.0).collect(), staged: None }));
        };
        let stock = node.registry.devices.stock(index)?;
        if !stock.allows(self.on_device.len()) {
            return Ok(None);
        }
        let (slot, mut packer) = (stock.take().get().await?, Packer::new(PART_LEN_MAX));
        let (mut spans, mut batch) = (Vec::new(), Batch::default());
        batch.expiry.clone_from(&self.expiry);
        while let Some((span, region)) = self.spans.front_mut().filter(|it| it.1.memory == memory)
            && let Some((offset, len)) = packer.fit(span.len)
        {
            let place = slot.span.start + offset;
            let (from, to) =
                if self.expiry.is_some() { (place, span.start) } else { (span.start, place) };
            batch.push(from, to, len);
            batch.guard(region);
            spans.push(Span::new(place, len));
            *span = Span::new(span.start + len, span.len - len);
            self.spans.pop_front_if(|it| it.0.len == 0);
        }
        Ok(Some(Part { spans, staged: Some((stock, slot, batch)) }))
    }
}
