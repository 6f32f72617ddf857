//! Carrying out one job: copying objects between the data file and memory, and computing their
//! checksums.
//!
//! The bytes pass through a buffer, since direct I/O needs aligned memory. They enter and leave a
//! segment by a transfer, even the holder's own, so that a worker that has stalled is fenced as any
//! client is.

use super::{
    Buffers, DATA_START, Disk,
    buffer::{Buffer, WINDOW_LEN_MAX},
    check_readable,
};
use crate::{
    client::TransferPlan,
    protocol::{BLOCK_LEN, Copied, DiskJob, Place, Placed, Role},
};
use kvferry::{Direction, LocalAddr, Span};
use kvferry_core::address::word;
use std::{io, ops::Range};
use xxhash_rust::xxh3::Xxh3Default;

/// A replica of a job, with the position of its holder.
type Side<'a> = (usize, &'a Place);

/// One object of a job.
struct Task<'a> {
    len: u64,
    /// The side that is read or written in windows: the source of a load, or the copy of a write.
    here: &'a Place,
    there: Side<'a>,
}

/// Consecutive blocks of the disk, which are read or written in one go.
struct Window {
    start: u64,
    len: u64,
    pieces: Vec<Piece>,
}

/// The bytes of one object that lie in a window.
struct Piece {
    task: usize,
    /// Where they start in the object.
    offset: u64,
    /// Where they are in the window.
    range: Range<usize>,
}

struct Run<'a> {
    disk: &'a Disk,
    job: &'a DiskJob,
    tasks: Vec<Task<'a>>,
    /// `None` for an object that is neither done nor failed.
    results: Vec<Option<Copied>>,
    /// The checksum so far. Pieces come in order, so only one object at a time is partly hashed.
    hasher: Xxh3Default,
}

impl Disk {
    /// `None` for a job that makes no sense. `transfer` returns whether all the plan's bytes have
    /// moved. The plan's local ranges are valid for the direction while it runs.
    pub(crate) fn run_job(
        &self,
        job: &DiskJob,
        role: Role,
        buffers: &mut Buffers,
        transfer: &mut dyn FnMut(TransferPlan, Direction) -> bool,
    ) -> Option<Vec<Copied>> {
        let objects = job.placement.objects.iter();
        let tasks = objects
            .map(|it| self.task(job, role, it.as_ref().ok()?))
            .collect::<Option<Vec<_>>>()?;
        let fencing_token = job.placement.holders.get(job.disk as usize)?.fencing_token;
        let (windows, results) = (windows(&tasks), vec![None; tasks.len()]);
        let mut run = Run { disk: self, job, tasks, results, hasher: Xxh3Default::new() };
        // The job stops at the first window that fails, and its unfinished objects count as failed.
        match role {
            Role::Load => _ = windows.iter().all(|window| run.load(window, buffers, transfer)),
            Role::Write if self.prepare_writes(&windows) => {
                _ = windows
                    .iter()
                    .all(|window| run.write(window, fencing_token, buffers, transfer));
            }
            Role::Write => {}
        }
        Some(run.results.into_iter().map(|result| result.unwrap_or(Copied::Failed)).collect())
    }

    fn task<'a>(&self, job: &DiskJob, role: Role, object: &'a Placed) -> Option<Task<'a>> {
        let mut sides = object.places();
        let (source, copy) = (sides.next()?, sides.next()?);
        let (here, there) = if role == Role::Load { (source, copy) } else { (copy, source) };
        let is_on_disk = |(holder, place): Side<'_>| {
            let mut is_inside = holder == job.disk as usize && object.len <= self.parts.len;
            place.visit(0, object.len, |start, len| is_inside &= start + len <= self.parts.len);
            is_inside
        };
        let is_possible = there.0 != job.disk as usize || role == Role::Write && is_on_disk(there);
        (is_on_disk(here) && is_possible).then_some(Task { len: object.len, here: here.1, there })
    }

    /// Returns whether the day's writes and the file system have room for the windows.
    fn prepare_writes(&self, windows: &[Window]) -> bool {
        let end = windows.iter().map(|window| window.start + window.len).max().unwrap_or(0);
        if let Err(error) = self.parts.files.grow_data(DATA_START + end) {
            let len = self.parts.files.data().size().unwrap_or(0).saturating_sub(DATA_START);
            self.report_failure(&error, len);
            return false;
        }
        self.charge(windows.iter().map(|window| window.len).sum())
    }

    /// Fills `bytes` from any offset of the disk. Returns the failure, if there is one.
    fn read_unaligned(&self, bytes: &mut [u8], start: u64, spare: &mut Buffer) -> Option<Copied> {
        let skipped = start % BLOCK_LEN;
        let (blocks, range) = (
            spare.get((skipped + bytes.len() as u64).next_multiple_of(BLOCK_LEN)),
            word(skipped)..word(skipped) + bytes.len(),
        );
        let is_read = self.read(blocks, start - skipped).is_ok_and(|len| range.end <= len);
        bytes.copy_from_slice(&blocks[range]);
        if is_read {
            return None;
        }
        let outage =
            check_readable(&*self.parts.files).inspect_err(|error| self.report_failure(error, 0));
        Some(outage.map_or(Copied::Failed, |()| Copied::Unreadable))
    }

    fn read(&self, blocks: &mut [u8], start: u64) -> io::Result<usize> {
        self.parts.files.data().read(blocks, DATA_START + start).inspect_err(|error| {
            self.warnings.warn(format_args!("cannot read {}: {error}", self.parts.name));
        })
    }
}

impl Run<'_> {
    /// Returns whether the job can go on.
    fn load(
        &mut self,
        window: &Window,
        buffers: &mut Buffers,
        transfer: &mut dyn FnMut(TransferPlan, Direction) -> bool,
    ) -> bool {
        let bytes = buffers.window.get(window.len);
        let read_len = self.disk.read(bytes, window.start).unwrap_or(0);
        for Piece { task, range, .. } in window.pieces.iter().filter(|it| read_len < it.range.end) {
            // A bad block must cost only the objects that it touches.
            let start = window.start + range.start as u64;
            let failure =
                self.disk.read_unaligned(&mut bytes[range.clone()], start, &mut buffers.spare);
            self.results[*task] = self.results[*task].or(failure);
        }
        let is_moved = transfer(self.plan(window, bytes), Direction::Write);
        if is_moved {
            self.sum(window, bytes);
        }
        is_moved
    }

    /// Returns whether the job can go on.
    fn write(
        &mut self,
        window: &Window,
        fencing_token: (u64, u64),
        buffers: &mut Buffers,
        transfer: &mut dyn FnMut(TransferPlan, Direction) -> bool,
    ) -> bool {
        let bytes = buffers.window.get(window.len);
        for Piece { task, offset, range } in &window.pieces {
            let (holder, place) = self.tasks[*task].there;
            if holder == self.job.disk as usize {
                let mut at = range.start;
                place.visit(*offset, range.len() as u64, |start, len| {
                    let part = &mut bytes[at..][..word(len)];
                    let failure = self.disk.read_unaligned(part, start, &mut buffers.spare);
                    self.results[*task] = self.results[*task].or(failure);
                    at += word(len);
                });
            }
        }
        if !transfer(self.plan(window, bytes), Direction::Read) {
            return false;
        }
        let Some(_writing) = self.disk.begin_writing(fencing_token) else { return false };
        if let Err(error) = self.disk.parts.files.data().write(bytes, DATA_START + window.start) {
            self.disk.report_failure(&error, 0);
            return false;
        }
        self.disk.report_success();
        self.sum(window, bytes);
        true
    }

    /// The transfers between `bytes`, which hold the window, and the pieces' replicas in memory.
    fn plan(&self, window: &Window, bytes: &mut [u8]) -> TransferPlan {
        let mut plan = TransferPlan::new(&self.job.placement.holders);
        let LocalAddr(start) = LocalAddr::of(bytes.as_mut_ptr());
        for Piece { task, offset, range } in &window.pieces {
            let there = self.tasks[*task].there;
            if there.0 != self.job.disk as usize {
                plan.add(there, *offset, Span::new(start + range.start as u64, range.len() as u64));
            }
        }
        plan
    }

    fn sum(&mut self, window: &Window, bytes: &[u8]) {
        for Piece { task, offset, range } in &window.pieces {
            if *offset == 0 {
                self.hasher.reset();
            }
            self.hasher.update(&bytes[range.clone()]);
            if offset + range.len() as u64 == self.tasks[*task].len {
                self.results[*task].get_or_insert(Copied::Whole(self.hasher.digest()));
            }
        }
    }
}

/// Cuts the tasks into pieces, in order, and joins those that lie in consecutive blocks.
fn windows(tasks: &[Task<'_>]) -> Vec<Window> {
    let mut windows = Vec::<Window>::new();
    for (task, Task { len, here, .. }) in tasks.iter().enumerate() {
        let mut offset = 0;
        here.visit(0, *len, |mut start, len| {
            let end = start + len;
            while start < end {
                let block = start - start % BLOCK_LEN;
                let is_open = |it: &Window| {
                    (it.start..=it.start + it.len).contains(&block)
                        && block < it.start + WINDOW_LEN_MAX
                };
                if !windows.last().is_some_and(is_open) {
                    windows.push(Window { start: block, len: 0, pieces: Vec::new() });
                }
                let Some(window) = windows.last_mut() else { return };
                let range = start - window.start..(end - window.start).min(WINDOW_LEN_MAX);
                window.len = window.len.max(range.end.next_multiple_of(BLOCK_LEN));
                window.pieces.push(Piece {
                    task,
                    offset,
                    range: word(range.start)..word(range.end),
                });
                offset += range.end - range.start;
                start = window.start + range.end;
            }
        });
    }
    windows
}
