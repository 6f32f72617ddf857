//! The target's end of a desk.

use super::{
    FarRegion, Reply, Request, Survey,
    lent::Lent,
    proof::Secret,
    window::Window,
    wire::{Outbox, Wire, garbled},
};
use crate::{
    Error, ErrorKind, Result, Span, device::pending::Pending, listen, node::Node, runtime,
};
use kvferry_hal::{Memory, Region};
use kvferry_hal_tcp::{Enrolment, socket::Stream};
use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::{Arc, OnceLock, atomic::Ordering},
    task::{Poll, Waker},
};

const REQUEST_LEN_MAX: u32 = 64 << 10;
/// With this many unanswered, we read no more.
const REQUEST_COUNT_MAX: usize = 64;
const LOAN_COUNT_MAX: usize = 1 << 16;

struct Server<'a> {
    node: &'a Node,
    /// Taken only by our drop.
    wire: Option<Wire>,
    outbox: Outbox,
    /// `None` if it lends nothing.
    secret: Option<Secret>,
    watch: u64,
    /// The office's count of changes when we last looked.
    change_count: u64,
    /// Whether the peer has a survey that it takes for current.
    has_survey: bool,
    owed: VecDeque<Owed>,
    /// Each with whether it was recalled.
    loans: HashMap<u64, (Arc<Lent>, bool)>,
    window: Option<Arc<OnceLock<Window>>>,
    enrolment: Enrolment,
}

enum Owed {
    Reply(Pending<Reply>),
    Copy(Pending<()>),
}

pub(crate) async fn serve(node: &Arc<Node>, stream: Stream, peer: SocketAddr) {
    let waker = runtime::waker().await;
    let is_near = node.config.same_host && listen::is_our_ip(peer.ip());
    let secret = stream.local_addr().ok().filter(|_| is_near).and_then(Secret::new);
    let mut server = Server {
        node,
        wire: Some(Wire::new(stream, REQUEST_LEN_MAX)),
        outbox: Outbox::default(),
        secret,
        watch: node.registry.devices.office.watch(waker.clone()),
        change_count: 0,
        has_survey: false,
        owed: VecDeque::new(),
        loans: HashMap::new(),
        window: None,
        enrolment: node.expiries.enrol(),
    };
    if let Err(error) = server.run(&waker).await {
        log::info!("dropped {peer}: {error}");
    }
    server.loans.clear();
}

impl Server<'_> {
    async fn run(&mut self, waker: &Waker) -> Result<()> {
        loop {
            self.tell_of_changes();
            self.send_replies(waker);
            // A peer that has hung up has given its copies up, and may have made newer ones.
            let Some(wire) = self.wire.as_mut().filter(|wire| !wire.has_ended()) else {
                return Ok(());
            };
            wire.flush(&mut self.outbox)?;
            let has_room = self.outbox.is_empty() && self.owed.len() < REQUEST_COUNT_MAX;
            match if has_room { wire.receive()? } else { None } {
                Some(request) => {
                    let owed = self.handle(request).unwrap_or_else(|error| Some(ready(Err(error))));
                    self.owed.extend(owed);
                    runtime::yield_now().await;
                }
                None => runtime::until(wire.event(has_room, &self.outbox)).await,
            }
        }
    }

    fn tell_of_changes(&mut self) {
        let count = self.node.registry.devices.office.change_count();
        if std::mem::replace(&mut self.change_count, count) == count {
            return;
        }
        if std::mem::take(&mut self.has_survey) {
            // In line with the replies, so that it cannot overtake the survey.
            self.owed.push_back(ready(Ok(Reply::Changed)));
        }
        let is_displaced = self.node.is_displaced.load(Ordering::Relaxed);
        for (&loan, (lent, is_recalled)) in &mut self.loans {
            if (is_displaced || lent.is_wanted_back()) && !std::mem::replace(is_recalled, true) {
                self.outbox.push(&Reply::Recall { loan });
            }
        }
    }

    fn send_replies(&mut self, waker: &Waker) {
        let poll = |owed: &mut Owed| match owed {
            Owed::Reply(reply) => reply.poll(waker),
            Owed::Copy(copy) => copy.poll(waker).map(|result| match result {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    Ok(Reply::Expired { time: self.node.expiries.time() })
                }
                result => result.map(|()| Reply::Copied),
            }),
        };
        while let Some(Poll::Ready(result)) = self.owed.front_mut().map(poll) {
            self.owed.pop_front();
            self.outbox.push(&result.unwrap_or_else(|error| match error.kind() {
                ErrorKind::Refused => Reply::Refused(error.to_string()),
                _ => Reply::Failed(error.to_string()),
            }));
        }
    }

    fn handle(&mut self, request: Request) -> Result<Option<Owed>> {
        Ok(Some(match request {
            Request::Return { loan } => {
                self.loans.remove(&loan);
                return Ok(None);
            }
            _ if self.node.is_displaced.load(Ordering::Relaxed) => {
                return Err(Error::new(ErrorKind::Refused, "another engine has our name"));
            }
            Request::Survey => ready(Ok(Reply::Survey(self.survey()))),
            Request::Borrow { loan, start, secret, importer } => {
                Owed::Reply(self.lend(loan, start, secret)?.export(importer))
            }
            Request::OpenWindow { device } => Owed::Reply(self.open_window(device)?),
            Request::Copy { is_write, slot, ranges, expiry } => {
                let expiry = is_write.then(|| self.enrolment.expiry(1, expiry));
                let window = self.window.as_ref().and_then(|it| it.get()).ok_or_else(garbled)?;
                Owed::Copy(window.copy(expiry, slot, &ranges)?)
            }
        }))
    }

    fn survey(&mut self) -> Survey {
        let (registry, devices) = (&self.node.registry, &self.node.registry.devices);
        let describe = |region: &Arc<Region>| match (region.memory, region.span) {
            (Memory::Device(device), span @ Span { start, len })
                if !region.in_flight.is_closed() =>
            {
                Some(FarRegion { start, len, device, is_direct: registry.fabric.has(span) })
            }
            _ => None,
        };
        self.has_survey = true;
        Survey {
            regions: registry.device_regions().iter().filter_map(describe).collect(),
            driver: devices.driver.map_or("", |driver| driver.name()).into(),
            proof: self.secret.as_ref().map(Secret::place),
        }
    }

    fn lend(&mut self, loan: u64, start: u64, secret: u64) -> Result<Arc<Lent>> {
        let (registry, devices) = (&self.node.registry, &self.node.registry.devices);
        if self.secret.as_ref().is_none_or(|ours| ours.value != secret) {
            return Err(Error::new(ErrorKind::Refused, "the process may not inspect the peer's"));
        }
        if self.loans.len() >= LOAN_COUNT_MAX || self.loans.contains_key(&loan) {
            return Err(Error::new(ErrorKind::Exhausted, "it has too many loans"));
        }
        let region = registry.regions().find(Span::new(start, 1)).cloned();
        let Some((Memory::Device(index), region)) = region.map(|it| (it.memory, it)) else {
            return Err(Error::new(
                ErrorKind::Refused,
                format!("no device has a region at {start:#x}"),
            ));
        };
        let lent = Lent::new(region, devices.stock(index)?.device.clone())?;
        self.loans.insert(loan, (lent.clone(), false));
        Ok(lent)
    }

    fn open_window(&mut self, index: u32) -> Result<Pending<Reply>> {
        let registry = self.node.registry.clone();
        if self.window.is_some()
            || !registry.device_regions().iter().any(|it| it.memory == Memory::Device(index))
        {
            return Err(Error::new(ErrorKind::Refused, "the device has no region"));
        }
        let stock = registry.devices.stock(index)?;
        let (device, place) = (stock.device.clone(), self.window.insert(Arc::default()).clone());
        let expiries = self.node.expiries.clone();
        Ok(stock.device.run(move |_, binding| {
            let window = Window::open(registry, device, binding)?;
            Ok(Reply::Window { start: place.get_or_init(|| window).start(), time: expiries.time() })
        }))
    }
}

fn ready(reply: Result<Reply>) -> Owed {
    Owed::Reply(Pending::ready(reply))
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let office = &self.node.registry.devices.office;
        office.unwatch(self.watch);
        if let Some(wire) = self.wire.take().filter(|_| !self.loans.is_empty()) {
            office.strand(wire, self.loans.drain().map(|(_, (lent, _))| lent).collect());
        }
    }
}
