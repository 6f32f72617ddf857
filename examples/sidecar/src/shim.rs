//! All that the sidecar asks of Linux.

use core::{
    ffi::{CStr, c_int},
    fmt::{self, Write},
    net::SocketAddr,
    ptr,
    time::Duration,
};
use heapless::{String, Vec};
use kvferry_core::{
    access::local,
    address::{LocalAddr, Span, pointer, word},
};
use kvferry_hal::{Fault, FaultKind, Wait};
pub(crate) use libc::{STDERR_FILENO as STDERR, STDOUT_FILENO as STDOUT};
use rustix::{
    event::{self, PollFd, PollFlags},
    fd::{AsRawFd, BorrowedFd, OwnedFd},
    fs::{self, Mode, OFlags},
    io::{self, Errno},
    mm::{self, MapFlags, ProtFlags},
    net::{self, AddressFamily, SocketFlags, SocketType, netlink, sockopt},
    time::{ClockId, Timespec, clock_gettime},
};

#[link(name = "c")]
unsafe extern "C" {}

const BACKLOG: i32 = 1024;
/// A connection whose peer's host is lost ends a little after this.
const KEEPALIVE: Duration = Duration::from_secs(60);
const BROKEN: Fault = Fault::new(FaultKind::Disconnected, "the connection broke");

pub(crate) struct Listener {
    socket: OwnedFd,
    pub(crate) address: SocketAddr,
}

pub(crate) struct Stream(OwnedFd);

pub(crate) struct Netlink(OwnedFd);

fn because(cause: &'static str) -> impl Fn(Errno) -> Fault {
    move |errno| Fault::new(FaultKind::Exhausted, cause).with_os_code(Some(errno.raw_os_error()))
}

/// It stays mapped.
pub(crate) fn map(path: &CStr) -> Result<Span, Fault> {
    let file = fs::open(path, OFlags::RDWR, Mode::empty());
    let file = file.map_err(because("cannot open the file"))?;
    let len = fs::fstat(&file).map_err(because("the file has no size"))?.st_size.unsigned_abs();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let start = unsafe { mm::mmap(ptr::null_mut(), word(len), access, MapFlags::SHARED, file, 0) };
    let start = start.map_err(because("cannot map the file, which must not be empty"))?;
    Ok(Span::new(LocalAddr::of(start).0, len))
}

impl Listener {
    pub(crate) fn open(address: SocketAddr) -> Result<Self, Fault> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let open = || {
            let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            // Its connections inherit these.
            sockopt::set_tcp_nodelay(&socket, true)?;
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
            sockopt::set_tcp_keepintvl(&socket, KEEPALIVE / 10)?;
            net::bind(&socket, &address)?;
            net::listen(&socket, BACKLOG)?;
            Ok(Self { address: net::getsockname(&socket)?.try_into()?, socket })
        };
        open().map_err(because("cannot listen at that address"))
    }

    pub(crate) fn wait(&self) -> Wait {
        Wait::readable(self.socket.as_raw_fd())
    }

    pub(crate) fn accept(&self) -> Result<(Stream, SocketAddr), Errno> {
        let (socket, peer) = net::acceptfrom_with(&self.socket, SocketFlags::NONBLOCK)?;
        Ok((Stream(socket), peer.ok_or(Errno::NOTCONN)?.try_into()?))
    }
}

impl Netlink {
    /// `None` where it is forbidden.
    pub(crate) fn open() -> Option<Self> {
        let (kind, protocol) = (SocketType::DGRAM, Some(netlink::SOCK_DIAG));
        net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::NONBLOCK, protocol)
            .ok()
            .map(Self)
    }

    pub(crate) fn ask(&self, request: &local::Request) -> Result<local::Reply, Errno> {
        let mut reply: local::Reply = [0; _];
        io::write(&self.0, request).and_then(|_| io::read(&self.0, &mut reply)).map(|_| reply)
    }
}

pub(crate) fn user() -> u32 {
    // SAFETY: it has no conditions.
    unsafe { libc::geteuid() }
}

/// Each call gives the number of bytes that moved, which is zero if it would have to wait. They take
/// addresses, since other processes may write the region at any time.
impl Stream {
    pub(crate) fn handle(&self) -> c_int {
        self.0.as_raw_fd()
    }

    pub(crate) fn send(&self, Span { start, len }: Span) -> Result<u64, Fault> {
        // SAFETY: the kernel only reads the range, and fails if it cannot.
        moved(unsafe { libc::send(self.handle(), pointer(start), word(len), libc::MSG_NOSIGNAL) })
    }

    /// # Safety
    /// The range must be ours to write.
    pub(crate) unsafe fn receive(&self, Span { start, len }: Span) -> Result<u64, Fault> {
        // SAFETY: the caller vouches for the range.
        moved(unsafe { libc::recv(self.handle(), pointer(start), word(len), 0) })
    }

    pub(crate) fn skip(&self, len: u64) -> Result<u64, Fault> {
        // SAFETY: with this flag, TCP writes nothing.
        moved(unsafe { libc::recv(self.handle(), ptr::null_mut(), word(len), libc::MSG_TRUNC) })
    }
}

fn moved(result: isize) -> Result<u64, Fault> {
    match result {
        1.. => Ok(result.unsigned_abs() as u64),
        // SAFETY: the C library gives this thread's own variable.
        -1 if unsafe { *libc::__errno_location() } == libc::EAGAIN => Ok(0),
        _ => Err(BROKEN),
    }
}

/// Sleeps until one of at most `N` events, and tells of each whether it has come.
pub(crate) fn poll<const N: usize>(
    waits: impl Iterator<Item = Wait>,
    timeout: Option<Duration>,
) -> Result<<Vec<bool, N> as IntoIterator>::IntoIter, Fault> {
    let watch = |wait: Wait| {
        let flags = if wait.writable { PollFlags::OUT } else { PollFlags::IN };
        // SAFETY: the caller keeps the sources of `waits` until we return.
        PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(wait.fd) }, flags)
    };
    let mut events: Vec<_, N> = waits.map(watch).collect();
    match event::poll(&mut events, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(errno) => return Err(because("cannot wait for connections")(errno)),
    }
    Ok(events.iter().map(|it| !it.revents().is_empty()).collect::<Vec<_, N>>().into_iter())
}

pub(crate) fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Prints as much of a line as fits.
pub(crate) fn print(fd: c_int, text: fmt::Arguments<'_>) {
    let mut line = String::<256>::new();
    _ = writeln!(line, "{text}");
    // SAFETY: the pointer and the length are those of `line`.
    unsafe { libc::write(fd, line.as_ptr().cast(), line.len()) };
}

pub(crate) fn report(fault: Fault) {
    // SAFETY: it gives a string for any number, which lasts since we have no other thread.
    let cause = fault.os_code.map(|code| unsafe { CStr::from_ptr(libc::strerror(code)) });
    match cause.and_then(|it| it.to_str().ok()) {
        Some(cause) => print(STDERR, format_args!("{fault}: {cause}")),
        None => print(STDERR, format_args!("{fault}")),
    }
}

pub(crate) fn abort() -> ! {
    // SAFETY: it has no conditions.
    unsafe { libc::abort() }
}
