//! A client and a holder under any replies, with the log records that fill a replica index.

use crate::messages;
use kvferry::{Direction, ErrorKind as Cause, Span};
use kvferry_store::{
    Entry, Error, ErrorKind, PutOptions, Result, Store, Tenant,
    internal::{
        Clock, Connection, DialError, HolderTransfer, Host, Lending, Memory, StoreParts, Task,
    },
};
use std::{
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

/// No bytes move, so none of these addresses is real.
const PARTS: [Span; 2] = [Span::new(1 << 20, 100), Span::new(2 << 20, 28)];
const SEGMENT: Span = Span::new(64, 1 << 16);
const PING_REPLY: [u8; 3] = [0x82, 0, 0x80];

#[derive(Clone, Default)]
struct Machine(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    script: VecDeque<(u8, Vec<u8>)>,
    now: Duration,
    is_closed: bool,
    /// The only memory that a transfer may touch, if that is known.
    allowed: Option<&'static [Span]>,
    /// A bit for each holder that fails.
    failing: u8,
    holder: Option<Task>,
}

struct ScriptedConnection(Machine, Vec<u8>);

/// The first byte chooses the call.
pub fn replies(input: &[u8]) {
    let Some((&call, input)) = input.split_first() else { return };
    let (machine, call) = (Machine::default(), call % 8);
    let script = [(2, &PING_REPLY[..])].into_iter().chain(messages(input));
    machine.state().script = script.map(|(tag, message)| (tag, message.to_vec())).collect();
    let host = Arc::new(machine.clone());
    let [master, name, engine, address] = ["m:1", "h:1", "h:2", "h:2"].map(String::from);
    let (timeout, is_loopback_only) = (Duration::from_secs(30), false);
    let parts = StoreParts {
        host: host.clone(),
        background: host.clone(),
        master,
        name,
        engine,
        address,
        is_loopback_only,
        timeout,
        start_timeout: timeout,
        tenant: Tenant::default(),
    };
    let lending = (call == 0).then_some(Lending { memory: host, disk: None });
    let Ok(store) = Store::assemble(parts, |_| Ok(lending)) else { return };
    let (keys, entries) = (["a", "b"], [Entry::new(b"a", &PARTS), Entry::new(b"b", &PARTS[..1])]);
    machine.state().allowed =
        [Some(&[SEGMENT][..]), None].get(usize::from(call)).copied().unwrap_or(Some(&PARTS));
    let count = match call {
        0 => {
            let holder = machine.state().holder.take();
            return holder.unwrap()();
        }
        1 => return drop(store.get("a")),
        2 => return drop(store.remove_matching(None, true)),
        // SAFETY: the machine touches no memory.
        3 => unsafe { store.put_many(&entries, &PutOptions::default()) }.map(|it| it.len()),
        // SAFETY: the machine touches no memory.
        4 => unsafe { store.get_many(&entries) }.map(|it| it.len()),
        5 => store.exists(&keys).map(|it| it.len()),
        6 => store.describe(&keys).map(|it| it.len()),
        _ => store.remove(&keys, false).map(|it| it.len()),
    };
    assert_eq!(count.unwrap_or(2), 2);
}

fn closed() -> Error {
    Error::new(ErrorKind::Engine(Cause::Closed), "closed")
}

impl Machine {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        self.state().now
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.state().now += time;
        self.check_open()
    }

    fn close(&self) {
        self.state().is_closed = true;
    }

    fn check_open(&self) -> Result<()> {
        if self.state().is_closed { Err(closed()) } else { Ok(()) }
    }
}

impl Host for Machine {
    /// One thread does all.
    fn spawn(&self, name: &str, task: Task) -> Result<Task> {
        match name {
            "kvferry-holder" => self.state().holder = Some(task),
            "kvferry-copier" => task(),
            _ => return Err(closed()),
        }
        Ok(Box::new(|| ()))
    }

    fn has_elections(&self) -> bool {
        false
    }

    fn leader(&self, _: Duration) -> Result<Option<String>> {
        Ok(Some("m:1".into()))
    }

    fn dial(&self, _: &str, _: Duration) -> std::result::Result<Box<dyn Connection>, DialError> {
        Ok(Box::new(ScriptedConnection(self.clone(), Vec::new())))
    }

    fn reaches(&self, _: &str, _: Duration) -> bool {
        true
    }

    unsafe fn transfer(
        &self,
        _: Direction,
        transfers: Vec<HolderTransfer<'_>>,
        _: Duration,
        tick: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>> {
        tick();
        let State { allowed, failing, .. } = *self.state();
        for block in transfers.iter().flat_map(|it| &it.blocks).filter(|block| block.len > 0) {
            let holds = |spans: &[Span]| spans.iter().any(|it| it.contains(block.local_span()));
            assert!(allowed.is_none_or(holds), "{block:?} is not the caller's memory");
        }
        let failure = || Error::new(ErrorKind::Engine(Cause::Unreachable), "the holder is gone");
        Ok((0..transfers.len()).map(|at| (failing >> (at % 6) & 1 == 1).then(failure)).collect())
    }
}

impl Connection for ScriptedConnection {
    fn send(&mut self, encode: &dyn Fn(Vec<u8>) -> Vec<u8>, _: Duration) -> Result<()> {
        encode(Vec::new());
        Ok(())
    }

    /// A tag's low bits choose a broken connection, silence or its message, and the others who
    /// fails.
    fn receive(&mut self, timeout: Duration) -> Result<Option<&[u8]>> {
        let state = &mut *self.0.state();
        state.is_closed |= state.script.is_empty();
        let (tag, message) = state.script.pop_front().ok_or_else(closed)?;
        state.failing = tag >> 2;
        self.1 = message;
        match tag % 4 {
            0 => Err(Error::new(ErrorKind::Master(Cause::Unreachable), "the connection broke")),
            1 => {
                state.now += timeout;
                Ok(None)
            }
            _ => Ok(Some(&self.1)),
        }
    }

    fn expect_delivery_within(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>, _: &dyn Fn(Vec<u8>) -> Vec<u8>) {}
}

impl Memory for Machine {
    fn payload(&self) -> Span {
        SEGMENT
    }

    fn fencing_table_start(&self) -> u64 {
        1 << 30
    }

    fn reset(&self) -> Result<u64> {
        Ok(0)
    }

    fn revoke(&self, token_index: u32) {
        assert!(token_index < 1 << 16, "there is no such fencing token");
    }

    fn is_fenced(&self, _: Range<u32>) -> bool {
        true
    }

    fn is_served(&self) -> bool {
        true
    }

    fn is_displaced(&self) -> bool {
        false
    }
}
