//! Threads as coroutines, which run one at a time in the order of the simulated clock.

use crate::world::{Pid, World, now, world};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    mem, ptr,
    time::Duration,
};

pub(crate) type TaskId = usize;
type Thread = Coroutine<(), (), ()>;

#[derive(Default)]
pub(crate) struct Scheduler {
    /// An entry counts only if it is its task's `alarm`.
    alarms: BinaryHeap<Reverse<(Duration, TaskId)>>,
    tasks: Vec<Task>,
    pub(crate) current: TaskId,
    /// Tasks of frozen processes that would have run.
    held: Vec<TaskId>,
}

struct Task {
    pid: Pid,
    alarm: Option<Duration>,
}

thread_local! {
    /// Apart from the world, since their destructors use that.
    static THREADS: RefCell<BTreeMap<TaskId, Thread>> = RefCell::default();
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

impl Scheduler {
    /// Has the task run at `time`, unless it is to run sooner.
    pub(crate) fn wake(&mut self, id: TaskId, time: Duration) {
        if self.tasks[id].alarm.is_none_or(|alarm| time < alarm) {
            self.tasks[id].alarm = Some(time);
            self.alarms.push(Reverse((time, id)));
        }
    }
}

impl World {
    pub(crate) fn thaw(&mut self, pid: Pid) {
        self.processes[pid].is_frozen = false;
        for id in mem::take(&mut self.scheduler.held) {
            // In any order.
            self.scheduler.wake(id, self.now + Duration::from_micros(self.rng.u64(..100)));
        }
    }

    fn next_task(&mut self) -> Option<TaskId> {
        loop {
            let Reverse((time, id)) = self.scheduler.alarms.pop()?;
            let task = &mut self.scheduler.tasks[id];
            if task.alarm.take_if(|alarm| *alarm == time).is_none() {
                continue;
            }
            self.now = self.now.max(time);
            if !self.processes[task.pid].is_frozen {
                self.scheduler.current = id;
                return Some(id);
            }
            self.scheduler.held.push(id);
        }
    }
}

pub(crate) fn spawn(pid: Pid, work: impl FnOnce() + 'static) -> TaskId {
    let thread = Coroutine::new(|yielder, ()| {
        YIELDER.set(yielder);
        work();
    });
    let id = world(|World { scheduler, now, .. }| {
        scheduler.tasks.push(Task { pid, alarm: None });
        scheduler.wake(scheduler.tasks.len() - 1, *now);
        scheduler.tasks.len() - 1
    });
    THREADS.with_borrow_mut(|threads| threads.insert(id, thread));
    id
}

/// Waits until `deadline`, or until the task is woken.
pub(crate) fn park(deadline: Duration) {
    world(|it| it.scheduler.wake(it.scheduler.current, deadline));
    let yielder = YIELDER.get();
    // SAFETY: only a running task calls this, and each sets `YIELDER` to its own whenever it starts
    // or resumes. That one lives as long as the task.
    unsafe { &*yielder }.suspend(());
    YIELDER.set(yielder);
}

pub(crate) fn sleep(time: Duration) {
    let deadline = now() + time;
    while now() < deadline {
        park(deadline);
    }
}

/// Ends the process and its tasks, whose destructors close its connections.
pub(crate) fn kill(pid: Pid) {
    let doomed: Vec<_> = world(|it| {
        it.processes[pid].is_dead = true;
        it.running.retain(|_, &mut running| running != pid);
        let is_its = |id: &TaskId, _: &mut Thread| it.scheduler.tasks[*id].pid == pid;
        THREADS.with_borrow_mut(|threads| threads.extract_if(.., is_its).collect())
    });
    drop(doomed);
}

/// Runs all tasks until the one called `main` ends, and then kills every process.
pub(crate) fn run_until_end_of(main: TaskId) {
    struct Sweeper;
    impl Drop for Sweeper {
        fn drop(&mut self) {
            // After a failure they are left alone, since to unwind them would hide it.
            match std::thread::panicking() {
                true => mem::forget(THREADS.take()),
                false => (0..world(|it| it.processes.len())).for_each(kill),
            }
        }
    }
    let _sweeper = Sweeper;
    while let Some(id) = world(World::next_task) {
        let Some(mut thread) = THREADS.with_borrow_mut(|it| it.remove(&id)) else { continue };
        match thread.resume(()) {
            CoroutineResult::Yield(()) => _ = THREADS.with_borrow_mut(|it| it.insert(id, thread)),
            CoroutineResult::Return(()) if id == main => return,
            CoroutineResult::Return(()) => {}
        }
    }
    panic!("the scenario waits for ever");
}
