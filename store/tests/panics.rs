//! A panic must end the process, and not leave a master or an engine that only seems healthy.

use kvferry::{Block, Config, Direction, Engine, LocalAddr, RemoteAddr};
use kvferry_store::{Master, MasterConfig, Store, StoreConfig};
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
    assert_aborts(|| {
        let master = Master::start(MasterConfig::new(([127, 0, 0, 1], 0).into()).unwrap()).unwrap();
        let mut config = StoreConfig::new(master.address().to_string());
        config.segment_len = 1 << 20;
        let engine = Engine::start(Config::new("127.0.0.1").unwrap()).unwrap();
        let store = Store::connect(engine, config).unwrap();
        store.put("key", b"value").unwrap();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            master.for_each_key(&kvferry_store::Tenant::default(), |_| panic!())
        }));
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
