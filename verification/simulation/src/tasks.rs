//! Threads as coroutines, which run one at a time in the order of the simulated clock.

use crate::world::{Pid, World, now, world};
use corosensei::{Coroutine, CoroutineResult, Yielder, stack::DefaultStack};
use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::BinaryHeap,
    mem, ptr,
    time::Duration,
};

pub(crate) type TaskId = usize;
type Thread = Coroutine<(), (), ()>;

/// One number for a time and a task halves the cost of the queue. It leaves the clock 78 hours.
const TASK_BITS: u32 = 16;

#[derive(Default)]
pub(crate) struct Scheduler {
    /// An alarm is a time in nanoseconds, and below that a task. It is stale unless it is that
    /// task's `alarm`.
    alarms: BinaryHeap<Reverse<u64>>,
    tasks: Vec<Task>,
    pub(crate) current: TaskId,
    /// Tasks of frozen processes that would have run.
    held: Vec<TaskId>,
}

struct Task {
    pid: Pid,
    alarm: Option<u64>,
}

thread_local! {
    /// The coroutines, by task. They are kept apart from the world, since their destructors use
    /// that.
    static THREADS: RefCell<Vec<Option<Box<Thread>>>> = const { RefCell::new(Vec::new()) };
    /// To map a stack for each task would take a fifth of the time.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

impl Scheduler {
    /// Has the task run at `time`, unless it is to run sooner. No seed lasts until a time that does
    /// not fit an alarm.
    pub(crate) fn wake(&mut self, id: TaskId, time: Duration) {
        assert!(id >> TASK_BITS == 0, "too many tasks");
        let Ok(alarm) = u64::try_from(time.as_nanos() << TASK_BITS | id as u128) else { return };
        if self.tasks[id].alarm.is_none_or(|earlier| alarm < earlier) {
            self.tasks[id].alarm = Some(alarm);
            self.alarms.push(Reverse(alarm));
        }
    }
}

impl World {
    pub(crate) fn thaw(&mut self, pid: Pid) {
        self.processes[pid].is_frozen = false;
        for id in mem::take(&mut self.scheduler.held) {
            // The tasks go on in any order.
            self.scheduler.wake(id, self.now + Duration::from_micros(self.rng.u64(..100)));
        }
    }

    fn next_task(&mut self) -> Option<TaskId> {
        loop {
            let Reverse(alarm) = self.scheduler.alarms.pop()?;
            let id = usize::try_from(alarm % (1 << TASK_BITS)).expect("it has 16 bits");
            let task = &mut self.scheduler.tasks[id];
            if task.alarm.take_if(|its| *its == alarm).is_none() {
                continue;
            }
            self.now = self.now.max(Duration::from_nanos(alarm >> TASK_BITS));
            if !self.processes[task.pid].is_frozen {
                self.scheduler.current = id;
                return Some(id);
            }
            self.scheduler.held.push(id);
        }
    }
}

pub(crate) fn spawn(pid: Pid, work: impl FnOnce() + 'static) -> TaskId {
    let stack = SPARE_STACKS.with_borrow_mut(Vec::pop).unwrap_or_default();
    let thread = Coroutine::with_stack(stack, |yielder, ()| {
        YIELDER.set(yielder);
        work();
    });
    let id = world(|World { scheduler, now, .. }| {
        scheduler.tasks.push(Task { pid, alarm: None });
        scheduler.wake(scheduler.tasks.len() - 1, *now);
        scheduler.tasks.len() - 1
    });
    THREADS.with_borrow_mut(|threads| threads.push(Some(thread.into())));
    id
}

/// Runs the thread's destructors, if it has not ended.
fn finish(mut thread: Thread) {
    thread.force_unwind();
    SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(thread.into_stack()));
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
    let killed: Vec<_> = world(|it| {
        it.processes[pid].is_dead = true;
        it.running.retain(|_, &mut running| running != pid);
        THREADS.with_borrow_mut(|threads| {
            let own = threads.iter_mut().zip(&it.scheduler.tasks).filter(|it| it.1.pid == pid);
            own.filter_map(|(thread, _)| thread.take()).collect()
        })
    });
    killed.into_iter().for_each(|thread| finish(*thread));
}

/// Runs all tasks until the one called `main` ends, and then kills every process.
pub(crate) fn run_until_end_of(main: TaskId) {
    struct Cleanup;
    impl Drop for Cleanup {
        fn drop(&mut self) {
            // After a failure the tasks are left alone, since to unwind them would hide it.
            if std::thread::panicking() {
                return mem::forget(THREADS.take());
            }
            (0..world(|it| it.processes.len())).for_each(kill);
            THREADS.take();
        }
    }
    let _cleanup = Cleanup;
    while let Some(id) = world(World::next_task) {
        let Some(mut thread) = THREADS.with_borrow_mut(|it| it[id].take()) else { continue };
        if thread.resume(()) == CoroutineResult::Yield(()) {
            THREADS.with_borrow_mut(|it| it[id] = Some(thread));
            continue;
        }
        finish(*thread);
        if id == main {
            return;
        }
    }
    panic!("the scenario waits for ever");
}
