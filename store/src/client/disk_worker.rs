//! The threads that ask the master for a disk's jobs, and carry them out. They use blocking I/O,
//! since containers forbid io_uring.

use super::{
    connection::{Dialer, MasterConnection},
    transfer::{Operation, STALL_TIMEOUT, TransferPlan},
};
use crate::{
    Result,
    disk::{Buffers, Disk},
    host::{Memory, Task},
    protocol::{Copied, DiskPoll, Reply, Request, Role},
};
use std::{convert::Infallible, sync::Arc, time::Duration};

/// How many workers each role has, and so how many of its reads or writes are under way at once.
const WORKER_COUNT: usize = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// A worker's waits do not depend on how long the caller lets its own calls take.
const TIMEOUT: Duration = Duration::from_secs(10);

struct Worker {
    dialer: Dialer,
    disk: Arc<Disk>,
    role: Role,
    buffers: Buffers,
}

/// Starts workers that run until the dialer's host is closed, and adds what waits for them to
/// `joins`.
pub(super) fn start(dialer: &Dialer, disk: &Arc<Disk>, joins: &mut Vec<Task>) -> Result<()> {
    for (role, name) in [(Role::Write, "kvferry-writer"), (Role::Load, "kvferry-loader")] {
        for _ in 0..WORKER_COUNT {
            let (host, dialer) = (&dialer.host, Dialer { timeout: TIMEOUT, ..dialer.clone() });
            let worker = Worker { dialer, disk: disk.clone(), role, buffers: Buffers::default() };
            joins.push(host.spawn(name, Box::new(|| worker.run()))?);
        }
    }
    Ok(())
}

impl Worker {
    fn run(mut self) {
        loop {
            let Err(error) = self.serve();
            log::debug!("a worker of {} has no job: {error}", self.disk.parts.name);
            if !self.disk.is_served() || self.dialer.host.sleep(RETRY_PAUSE).is_err() {
                return;
            }
        }
    }

    fn serve(&mut self) -> Result<Infallible> {
        let mut connection = self.dialer.dial().map_err(|it| it.error)?;
        let mut results = Vec::new();
        loop {
            (connection, results) = self.work(connection, results)?;
        }
    }

    /// Reports the `results` of the last job, and carries out the next if one comes.
    fn work(
        &mut self,
        mut connection: MasterConnection,
        results: Vec<Copied>,
    ) -> Result<(MasterConnection, Vec<Copied>)> {
        let Self { dialer, disk, role, buffers } = self;
        let (member, writable_len) = (disk.member(), disk.writable_len());
        let poll = Request::DiskPoll(DiskPoll { member, role: *role, writable_len, results });
        let job = dialer.interpret(connection.exchange(&poll)?, |reply| match reply {
            Reply::Done => Some(None),
            Reply::DiskJob(job) if job.placement.is_valid(job.placement.objects.len()) => {
                Some(Some(job))
            }
            _ => None,
        })?;
        let Some(job) = job else { return Ok((connection, Vec::new())) };
        let mut operation = Operation::new(connection, job.placement.timeout);
        let mut tick = || {
            operation.renew();
            dialer.host.check_open().is_ok()
        };
        let mut transfer = |plan: TransferPlan, direction| {
            let holders = &job.placement.holders;
            // SAFETY: `run_job` keeps the plan's local ranges valid for `direction` during this
            // call.
            tick()
                && unsafe { plan.run(dialer, direction, holders, STALL_TIMEOUT, &mut tick) }
                    .is_ok_and(|failures| failures.iter().all(Option::is_none))
        };
        let results = disk.run_job(&job, *role, buffers, &mut transfer);
        let results = results.ok_or_else(|| dialer.protocol_error())?;
        if results.contains(&Copied::Failed) {
            // The master offers the same objects again at once.
            dialer.host.sleep(RETRY_PAUSE / 10)?;
        }
        Ok((operation.connection, results))
    }
}
