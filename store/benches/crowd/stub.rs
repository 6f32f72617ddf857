//! A real client or holder, but for its bytes: its segment has no memory, and its transfers take
//! no time.

use kvferry::{Direction, Engine, Span};
use kvferry_store::{
    Error, Result, Store, Tenant,
    internal::{
        Clock, Connection, DialError, HolderTransfer, Host, Lending, Machine, Memory, StoreParts,
        Task,
    },
};
use std::{ops::Range, sync::Arc, time::Duration};

struct StubHost(Machine);
struct StubMemory(u64);

pub(crate) fn join(engine: &Arc<Engine>, master: &str, number: usize, len: u64) -> Result<Store> {
    let stub = || Machine::new(engine.clone(), master).map(|it| Arc::new(StubHost(it)));
    let name = format!("host-{}:{}", number / 8, 1 + number % 8);
    let parts = StoreParts {
        host: stub()?,
        background: stub()?,
        master: master.into(),
        engine: name.clone(),
        name,
        address: String::new(),
        is_loopback_only: false,
        timeout: engine.config().timeout,
        start_timeout: engine.config().timeout,
        tenant: Tenant::default(),
    };
    Store::assemble(parts, |_| {
        Ok((len > 0).then(|| Lending { memory: Arc::new(StubMemory(len)), disk: None }))
    })
}

impl Clock for StubHost {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, time: Duration) -> Result<()> {
        self.0.sleep(time)
    }

    fn close(&self) {
        self.0.close();
    }

    fn check_open(&self) -> Result<()> {
        self.0.check_open()
    }
}

impl Host for StubHost {
    fn spawn(&self, name: &str, task: Task) -> Result<Task> {
        self.0.spawn(name, task)
    }

    fn has_elections(&self) -> bool {
        self.0.has_elections()
    }

    fn leader(&self, timeout: Duration) -> Result<Option<String>> {
        self.0.leader(timeout)
    }

    fn dial(
        &self,
        address: &str,
        timeout: Duration,
    ) -> std::result::Result<Box<dyn Connection>, DialError> {
        self.0.dial(address, timeout)
    }

    fn reaches(&self, _: &str, _: Duration) -> bool {
        true
    }

    unsafe fn transfer(
        &self,
        _: Direction,
        transfers: Vec<HolderTransfer<'_>>,
        _: Duration,
        _: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Option<Error>>> {
        Ok(vec![None; transfers.len()])
    }
}

impl Memory for StubMemory {
    fn payload(&self) -> Span {
        Span::new(1 << 40, self.0)
    }

    fn fencing_table_start(&self) -> u64 {
        0
    }

    fn reset(&self) -> Result<u64> {
        Ok(0)
    }

    fn revoke(&self, _: u32) {}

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
