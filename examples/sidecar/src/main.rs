//! Lets kvferry and Mooncake peers read and write a file's memory, such as one in `/dev/shm` that
//! another container maps.
//!
//! ```sh
//! kvferry-sidecar 10.0.0.1:15000 /dev/shm/kv 10.0.0.0/24
//! ```
//!
//! It admits its user's and root's processes on its own host, and anyone in the networks given.
//!
//! It has no allocator and a panic handler of its own, so it would not link if `kvferry-core` or
//! `kvferry-hal` used `alloc` or `std`.

#![no_std]
#![no_main]

mod admission;
mod service;
mod session;
mod shim;

use admission::Admission;
use core::{
    convert::Infallible,
    ffi::{CStr, c_char, c_int},
    net::SocketAddr,
    panic::PanicInfo,
    slice,
    time::Duration,
};
use heapless::Vec;
use kvferry_hal::{Fault, FaultKind};
use service::Service;
use session::{Port, Session};
use shim::{Listener, STDERR, STDOUT};

/// Beyond it, the connection that has been still for longest makes room.
const SESSION_COUNT_MAX: usize = 512;
const USAGE: Fault = Fault::new(
    FaultKind::Unsupported,
    "usage: kvferry-sidecar IP:PORT FILE [NETWORKS], with the IP by which peers reach this host",
);

#[unsafe(no_mangle)]
extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: the C runtime passes `count` pointers.
    let words = unsafe { slice::from_raw_parts(words, count.unsigned_abs() as usize) };
    // SAFETY: each is to a string, which lasts as long as the process.
    let text = |word| unsafe { CStr::from_ptr(word) };
    let Err(fault) = match *words {
        [_, address, file] => serve(text(address), text(file), c""),
        [_, address, file, networks] => serve(text(address), text(file), text(networks)),
        _ => Err(USAGE),
    };
    shim::report(fault);
    1
}

fn serve(address: &CStr, file: &CStr, networks: &CStr) -> Result<Infallible, Fault> {
    let address = address.to_str().ok().and_then(|text| text.trim().parse::<SocketAddr>().ok());
    let address = address.filter(|it| !it.ip().is_unspecified()).ok_or(USAGE)?;
    let mut admission = Admission::new(networks)?;
    let region = shim::map(file)?;
    let control = Listener::open(address)?;
    let data = Listener::open(SocketAddr::new(address.ip(), 0))?;
    let service = Service::new(control.address, data.address, region)?;
    shim::print(STDOUT, format_args!("{} serves {region}", control.address));

    let listeners = [(control, Port::Control), (data, Port::Data)];
    let mut sessions = Vec::<Session<'_>, SESSION_COUNT_MAX>::new();
    let mut may_accept = true;
    loop {
        let doors = listeners.iter().map(|it| it.0.wait()).filter(|_| may_accept);
        let is_timed = !may_accept || sessions.iter().any(Session::is_in_request);
        let waits = sessions.iter().map(Session::wait).chain(doors);
        let timeout = is_timed.then_some(Duration::from_secs(1));
        let mut is_ready = shim::poll::<{ SESSION_COUNT_MAX + 2 }>(waits, timeout)?;

        let now = shim::now();
        sessions.retain_mut(|session| match is_ready.next() {
            Some(true) => session.advance(&service, now).is_ok(),
            _ => !session.is_overdue(now),
        });
        may_accept = true;
        for ((listener, port), _) in listeners.iter().zip(is_ready).filter(|it| it.1) {
            let Ok((stream, peer)) = listener.accept() else {
                may_accept = false;
                continue;
            };
            if admission.admits(&stream, *port, (listener.address, peer)) {
                let stillest = (0..sessions.len()).min_by_key(|&at| sessions[at].moved_at);
                if let Some(at) = stillest.filter(|_| sessions.is_full()) {
                    sessions.swap_remove(at);
                }
                _ = sessions.push(Session::new(stream, *port, now));
            }
        }
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    shim::print(STDERR, format_args!("{info}"));
    shim::abort()
}
