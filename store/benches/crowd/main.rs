//! One real master, in a process of its own, under a crowd of holders and clients.
//!
//! The arguments are the numbers of holders to try. Each takes some six fds.

mod stub;

use kvferry::{Config, Engine, Span};
use kvferry_store::{Entry, Master, MasterConfig, PutOptions, Store};
use std::{
    env,
    error::Error,
    fs,
    io::stdin,
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

const KEY_COUNT: u64 = 1_000_000;
const BLOCK: [Span; 1] = [Span::new(1 << 20, 2 << 20)];
const BATCH: u64 = 32;
const CLIENT_COUNT: usize = 8;
const ROW_TIME: Duration = Duration::from_secs(4);

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// The master's process. It ends with this process, whose pipe it reads.
struct MasterProcess(Child);

struct Crowd {
    master: MasterProcess,
    clients: Vec<Store>,
    /// The number of the next key to put.
    number: AtomicU64,
}

fn main() -> Outcome {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [flag, address] = &arguments[..]
        && flag == "--master"
    {
        let mut config = MasterConfig::new(address.parse()?)?;
        // Lookups at this rate would otherwise lease the whole pool.
        config.policy.lease = Duration::from_secs(1);
        let _master = Master::start(config)?;
        return Ok(stdin().read_line(&mut String::new()).map(drop)?);
    }
    arguments.iter().try_for_each(|count| measure(count.parse()?))
}

fn measure(holder_count: usize) -> Outcome {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let engine = Arc::new(Engine::start(Config::new("127.0.0.1")?)?);
    let (master, start) = (MasterProcess::start(&address)?, Instant::now());
    let join = |count, len| -> kvferry_store::Result<Vec<_>> {
        (0..count).map(|number| stub::join(&engine, &address, number, len)).collect()
    };
    let _holders = join(holder_count, KEY_COUNT / holder_count as u64 * BLOCK[0].len)?;
    println!("{holder_count} holders join in {:.2?}", start.elapsed());
    let mut crowd = Crowd { master, clients: join(CLIENT_COUNT, 0)?, number: 0.into() };

    thread::sleep(Duration::from_secs(1));
    let before = crowd.master.cpu_time()?;
    thread::sleep(ROW_TIME);
    let share = (crowd.master.cpu_time()? - before).div_duration_f64(ROW_TIME);
    println!("  idle, the master takes {:.0}% of a core", 100.0 * share);

    let is_full = |crowd: &Crowd, _| crowd.number.load(Relaxed) >= KEY_COUNT * 9 / 10;
    crowd.row("put, with space", Crowd::put, is_full)?;
    let is_over = |_: &Crowd, time| time >= ROW_TIME;
    crowd.row("look up", Crowd::look_up, is_over)?;
    crowd.row("get", Crowd::get, is_over)?;
    while crowd.number.load(Relaxed) < KEY_COUNT {
        crowd.put(&crowd.clients[0])?;
    }
    crowd.row("put, full", Crowd::put, is_over)?;

    thread::sleep(Duration::from_secs(1));
    drop(crowd.master);
    let start = Instant::now();
    crowd.master = MasterProcess::start(&address)?;
    // A removal succeeds once every holder's replica index is in.
    while crowd.clients[0].remove(&["none"], false).is_err() {
        thread::sleep(Duration::from_millis(10));
    }
    let time = start.elapsed();
    let count = crowd.clients[0].remove_matching(None, true)?;
    println!("  a new master has {count} keys back in {time:.2?}");
    Ok(())
}

impl Crowd {
    /// Every client repeats `call` until `is_done`, which is told the time.
    fn row(
        &self,
        name: &str,
        call: fn(&Self, &Store) -> Outcome,
        is_done: fn(&Self, Duration) -> bool,
    ) -> Outcome {
        let (start, cpu_before) = (Instant::now(), self.master.cpu_time()?);
        let work = |store| -> Outcome<Vec<_>> {
            let mut times = Vec::new();
            while !is_done(self, start.elapsed()) {
                let call_start = Instant::now();
                call(self, store)?;
                times.push(call_start.elapsed());
            }
            Ok(times)
        };
        let times = thread::scope(|scope| {
            let threads: Vec<_> = self.clients.iter().map(|it| scope.spawn(|| work(it))).collect();
            threads.into_iter().map(|it| it.join().unwrap()).collect::<Outcome<Vec<_>>>()
        });
        let (mut times, time) = (times?.concat(), start.elapsed());
        times.sort_unstable();
        let rate = times.len() as f64 / time.as_secs_f64();
        println!(
            "  {name:<14} {rate:>6.0} calls/s, {:>8.0} keys/s, median {:.2?}, 99% {:.2?}, on {:.2} cores",
            rate * BATCH as f64,
            times[times.len() / 2],
            times[times.len() * 99 / 100],
            (self.master.cpu_time()? - cpu_before).div_duration_f64(time),
        );
        Ok(())
    }

    fn put(&self, store: &Store) -> Outcome {
        let keys = batch_from(self.number.fetch_add(BATCH, Relaxed));
        // SAFETY: a stub touches no memory.
        let results = unsafe { store.put_many(&entries(&keys), &PutOptions::default()) }?;
        Ok(results.into_iter().try_for_each(|result| result.map(drop))?)
    }

    fn look_up(&self, store: &Store) -> Outcome {
        let is_all_there = store.exists(&self.stored_batch())?.into_iter().all(|it| it);
        Ok(is_all_there.then_some(()).ok_or("a key is missing")?)
    }

    fn get(&self, store: &Store) -> Outcome {
        // SAFETY: a stub touches no memory.
        let results = unsafe { store.get_many(&entries(&self.stored_batch())) }?;
        Ok(results.into_iter().try_for_each(|it| it.map(drop))?)
    }

    fn stored_batch(&self) -> Vec<String> {
        batch_from(fastrand::u64(..KEY_COUNT / 2 / BATCH) * BATCH)
    }
}

fn batch_from(first: u64) -> Vec<String> {
    (first..first + BATCH).map(|number| format!("{number:0100}")).collect()
}

fn entries(keys: &[String]) -> Vec<Entry<'_>> {
    keys.iter().map(|key| Entry::new(key.as_bytes(), &BLOCK)).collect()
}

impl MasterProcess {
    fn start(address: &str) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        Ok(Self(command.args(["--master", address]).stdin(Stdio::piped()).spawn()?))
    }

    fn cpu_time(&self) -> Outcome<Duration> {
        let mut nanos = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += figures.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanos))
    }
}

impl Drop for MasterProcess {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
