//! Serving a request that names device memory, for a transport that moves host memory by itself.

use crate::{
    Shared,
    bounce::{BUFFER_LEN, BounceBuffer, Packer},
    device::{CopyList, Device},
};
use kvferry_core::address::Span;
use kvferry_hal::{BoxFuture, Error, ErrorKind, Memory, Region, Result};
use kvferry_os::{device_service::Relay, executor, expiry::Expiry, pending::Pending};
use std::{collections::VecDeque, iter, sync::Arc};

/// Requests are served one by one, and have about a bounce buffer's length. Cut into parts, they
/// keep the device and the socket busy together.
const PART_LEN_MAX: u64 = BUFFER_LEN / 4;

pub(crate) struct DeviceRelay {
    shared: Arc<Shared>,
    /// `None` for a read.
    expiry: Option<Expiry>,
    /// What is left of the request.
    ranges: VecDeque<(Span, Arc<Region>)>,
    /// The part that the socket is moving, or whose copy waits for an extension.
    on_socket: Option<Part>,
    /// The oldest first.
    on_device: VecDeque<(Pending<()>, Part)>,
}

struct Part {
    /// What the socket moves: places in the bounce buffer, or else the regions' own memory.
    spans: Vec<Span>,
    staged: Option<(Arc<Device>, Arc<BounceBuffer>, CopyList)>,
}

// SAFETY: the spans are those of `on_socket`, which keeps its bounce buffer until the next call.
// `cut` makes none that is empty, and takes the unstaged ones from the request's host regions.
unsafe impl Relay for DeviceRelay {
    fn next(&mut self) -> BoxFuture<'_, Result<&[Span]>> {
        Box::pin(async {
            let stuck = || Err(Error::new(ErrorKind::Device, "a copy is stuck in the device"));
            let next = executor::within(self.shared.engine.timeout, self.next_part()).await;
            self.on_socket = next.unwrap_or_else(stuck)?;
            Ok(self.on_socket.as_ref().map_or(&[][..], |part| &part.spans))
        })
    }
}

impl DeviceRelay {
    pub(crate) fn new(
        shared: Arc<Shared>,
        ranges: Vec<(Span, Arc<Region>)>,
        expiry: Option<Expiry>,
    ) -> Self {
        Self { shared, expiry, ranges: ranges.into(), on_socket: None, on_device: VecDeque::new() }
    }

    /// `None` when all of the request is in its destination.
    async fn next_part(&mut self) -> Result<Option<Part>> {
        let moved = self.on_socket.take();
        if self.expiry.is_none() {
            drop(moved);
            while let Some(part) = self.cut().await? {
                self.copy(part);
            }
            return self.oldest().await;
        }
        if let Some(received) = moved {
            self.copy(received);
        }
        loop {
            if let Some(part) = self.cut().await? {
                return Ok(Some(part));
            }
            if self.oldest().await?.is_none() {
                return Ok(None);
            }
        }
    }

    async fn oldest(&mut self) -> Result<Option<Part>> {
        let Some((copy, part)) = self.on_device.pop_front() else { return Ok(None) };
        if let Err(error) = copy.get().await {
            // If the write has only expired, the next call copies this part again.
            self.on_socket = Some(part);
            return Err(error);
        }
        Ok(Some(part))
    }

    fn copy(&mut self, part: Part) {
        let copy = match &part.staged {
            Some((device, buffer, list)) => {
                let kind = buffer.copy_kind(device, self.expiry.is_some());
                // SAFETY: `cut` paired places in the buffer with ranges of the list's regions.
                unsafe { device.copy(kind, list.clone(), buffer.clone()) }
            }
            None => Pending::ready(Ok(())),
        };
        self.on_device.push_back((copy, part));
    }

    /// The next ranges that lie in one kind of memory. `None` if none is left, or no bounce buffer.
    async fn cut(&mut self) -> Result<Option<Part>> {
        let Some(memory) = self.ranges.front().map(|it| it.1.memory()) else { return Ok(None) };
        let Memory::Device(index) = memory else {
            let ranges = iter::from_fn(|| self.ranges.pop_front_if(|it| it.1.memory() == memory));
            return Ok(Some(Part { spans: ranges.map(|it| it.0).collect(), staged: None }));
        };
        let (pool, device) = (self.shared.pool(Some(index))?, self.shared.device(index)?);
        if !pool.allows(self.on_device.len()) {
            return Ok(None);
        }
        let (buffer, mut packer) = (pool.take().get().await?, Packer::new(PART_LEN_MAX));
        let (mut spans, mut list) = (Vec::new(), CopyList::default());
        list.expiry.clone_from(&self.expiry);
        while let Some((span, region)) =
            self.ranges.front_mut().filter(|it| it.1.memory() == memory)
            && let Some((offset, len)) = packer.fit(span.len)
        {
            let place = buffer.span.start + offset;
            let (from, to) =
                if self.expiry.is_some() { (place, span.start) } else { (span.start, place) };
            list.push(from, to, len);
            list.guard(region);
            spans.push(Span::new(place, len));
            *span = Span::new(span.start + len, span.len - len);
            self.ranges.pop_front_if(|it| it.0.len == 0);
        }
        Ok(Some(Part { spans, staged: Some((device, buffer, list)) }))
    }
}
