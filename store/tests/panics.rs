//! A panic must end the process, and not leave a master or an engine that only seems healthy.

use kvferry::{Block, Config, Direction, Engine, LocalAddr, RemoteAddr};
use kvferry_store::{Master, MasterConfig};
use std::{
    env,
    net::TcpListener,
    os::unix::process::ExitStatusExt,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    process::Command,
    sync::Arc,
    task::{Context, Wake, Waker},
    thread,
    time::Duration,
};

const SIGABRT: i32 = 6;

/// Runs the calling test again in a second process, where `scenario` must abort.
fn assert_aborts(scenario: fn()) {
    if env::var_os("IS_SECOND_PROCESS").is_some() {
        return scenario();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact"]).env("IS_SECOND_PROCESS", "1");
    let done = command.current_dir(env!("CARGO_TARGET_TMPDIR")).output().unwrap();
    assert_eq!(done.status.signal(), Some(SIGABRT));
    assert!(String::from_utf8_lossy(&done.stderr).contains("kvferry: stopping"));
}

#[test]
fn panic_under_the_masters_lock_ends_the_process() {
    struct Panics;
    impl log::Log for Panics {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        /// A master logs this under its lock, on the thread that starts it.
        fn log(&self, record: &log::Record<'_>) {
            assert!(!record.args().to_string().starts_with("leads"));
        }

        fn flush(&self) {}
    }

    assert_aborts(|| {
        log::set_logger(&Panics).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        let config = MasterConfig::new(([127, 0, 0, 1], 0).into()).unwrap();
        let _ = catch_unwind(AssertUnwindSafe(|| Master::start(config)));
    });
}

#[test]
fn panic_on_a_worker_ends_the_process() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!();
        }
    }

    assert_aborts(|| {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut config = Config::new("127.0.0.1").unwrap();
        config.timeout = Duration::from_secs(1);
        let (engine, peer) = (Engine::start(config).unwrap(), silent.local_addr().unwrap());
        let block = Block { local: LocalAddr::of(b"x".as_ptr()), remote: RemoteAddr(8), len: 1 };
        // SAFETY: the byte is static.
        let transfer = unsafe { engine.submit(&peer.to_string(), Direction::Write, [block]) };
        let (mut transfer, waker) = (pin!(transfer.unwrap()), Waker::from(Arc::new(Panics)));
        assert!(transfer.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        thread::sleep(Duration::from_secs(20));
    });
}
