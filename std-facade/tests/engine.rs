//! What only the Rust API offers. The tests between processes are in `tests/`.

use kvferry::{Block, Config, Direction, Engine, ErrorKind, LocalAddr, RemoteAddr};
use std::{
    net::TcpListener,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

fn start() -> Engine {
    Engine::start(Config::new("127.0.0.1").unwrap()).unwrap()
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn transfer_is_a_future() {
    let (target, initiator) = (start(), start());
    let (mut remote, local) = (target.allocate(5).unwrap(), initiator.allocate(5).unwrap());
    remote.copy_in(0, b"ferry").unwrap();
    let block = Block { local: local.address(), remote: RemoteAddr(remote.address().0), len: 5 };
    // SAFETY: `local` outlives the transfer, and is not used meanwhile.
    let transfer = unsafe { initiator.submit(target.name(), Direction::Read, [block]) };
    assert_eq!(block_on(transfer.unwrap()), Ok(()));
    let mut arrived = [0; 5];
    local.copy_out(0, &mut arrived).unwrap();
    assert_eq!(&arrived, b"ferry");
}

#[test]
fn interrupt_hook_cancels_a_call_to_a_silent_peer() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config = Config::new("127.0.0.1").unwrap();
    config.interrupt = Some(|| true);
    let peer = silent.local_addr().unwrap().to_string();
    let error = Engine::start(config).unwrap().write(&peer, b"x", RemoteAddr(1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
}

#[test]
fn buffer_checks_its_bounds_and_cannot_be_unregistered() {
    let engine = start();
    let mut buffer = engine.allocate(8).unwrap();
    for offset in [8, usize::MAX] {
        assert_eq!(buffer.copy_in(offset, b"x").unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let starts: [LocalAddr; 1] = [buffer.address()];
    assert_eq!(engine.unregister(&starts).unwrap_err().kind(), ErrorKind::NotRegistered);
}
