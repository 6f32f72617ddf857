//! The Unix socket of one lane. It passes memory files, wakes an end that sleeps, and closes when
//! either end dies.

use crate::fault::{GONE, because};
use kvferry_hal::{Fault, FaultKind, Wait};
use kvferry_os::{
    executor,
    fork::{Private, without_forks},
    panic::spawn,
    rights,
};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{MsgFlags, getsockopt, recvmsg, sockopt::PeerCredentials},
    unistd::geteuid,
};
use std::{
    fs::{self, File},
    net::Shutdown,
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// What the kernel calls a user that this process's user namespace has no number for.
const UNMAPPED_USER: u32 = 65534;
const CLOSING_COUNT_MAX: usize = 64;

pub(crate) const GARBLED: Fault =
    Fault::new(FaultKind::Protocol, "the peer sent a malformed message on the same-host path");

/// The id by which [`Message::File`] names the control block.
pub(crate) const CONTROL_BLOCK_ID: u64 = 0;

/// Three little-endian words, of which the first tells the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// The initiator's first message: what the target gave it in the handshake.
    Ticket([u64; 2]),
    /// The target's first message, with the ring's file.
    Welcome { receipt: u64, lane_index: u32 },
    /// The ring has changed.
    Wake,
    /// Asks for the memory file with this id. The answer is the same, with the file if it may be
    /// had.
    File(u64),
}

/// A message, and the file that came with it.
type Received = (Message, Option<Private<File>>);

pub(crate) struct Socket {
    /// `None` only while it is dropped.
    inner: Option<Private<socket2::Socket>>,
    /// If the other end is this user's: its pid, which is zero if this pid namespace lacks it.
    pub(crate) same_user_pid: Option<u32>,
}

/// How many threads are closing the sockets of other users.
static CLOSING_COUNT: AtomicUsize = AtomicUsize::new(0);

impl Message {
    fn encode(self) -> [[u8; 8]; 3] {
        let words = match self {
            Self::Ticket([first, second]) => [1, first, second],
            Self::Welcome { receipt, lane_index } => [2, receipt, lane_index.into()],
            Self::Wake => [3, 0, 0],
            Self::File(id) => [4, id, 0],
        };
        words.map(u64::to_le_bytes)
    }

    fn decode(words: [[u8; 8]; 3]) -> Option<Self> {
        Some(match words.map(u64::from_le_bytes) {
            [1, first, second] => Self::Ticket([first, second]),
            [2, receipt, index] => Self::Welcome { receipt, lane_index: index.try_into().ok()? },
            [3, 0, 0] => Self::Wake,
            [4, id, 0] => Self::File(id),
            _ => return None,
        })
    }
}

impl Socket {
    /// `socket` must not block.
    pub(crate) fn new(socket: Private<socket2::Socket>) -> Self {
        Self { same_user_pid: same_user_pid(&socket), inner: Some(socket) }
    }

    fn inner(&self) -> &socket2::Socket {
        self.inner.as_ref().expect("it is taken only by the drop")
    }

    /// Whether to wait before taking more connections, since so many are slow to close.
    pub(crate) fn is_closing_many() -> bool {
        CLOSING_COUNT.load(Relaxed) >= CLOSING_COUNT_MAX
    }

    pub(crate) fn readable(&self) -> Wait {
        Wait::readable(self.inner().as_raw_fd())
    }

    /// Never waits: an end that reads what it is sent has at most a few messages queued.
    pub(crate) fn send(&self, message: Message, file: Option<&File>) -> Result<(), Fault> {
        let (socket, words) = (self.inner().as_fd(), message.encode());
        match rights::send(socket, words.as_flattened(), file.map(File::as_fd)) {
            Ok(()) => Ok(()),
            Err(Errno::EPIPE | Errno::ECONNRESET) => Err(GONE),
            Err(errno) => Err(because("a message to the peer's socket fails")(errno)),
        }
    }

    /// A failure means that the other end is gone, or has earlier messages to wake it.
    pub(crate) fn wake(&self) {
        let _ = self.send(Message::Wake, None);
    }

    /// The next message, if one has come. Another user's must have no file.
    pub(crate) fn try_receive(&self) -> Result<Option<Message>, Fault> {
        // A message with a file is left unread, for the reason that `drop` gives.
        if self.same_user_pid.is_none() {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_PEEK;
            match recvmsg::<()>(self.inner().as_raw_fd(), &mut [], None, flags) {
                Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
                Err(_) => return Err(GONE),
                Ok(next) if next.flags.contains(MsgFlags::MSG_CTRUNC) => return Err(GARBLED),
                Ok(_) => {}
            }
        }
        Ok(self.receive()?.map(|(message, _)| message))
    }

    /// The next message and its file, if one has come.
    pub(crate) fn try_receive_file(&self) -> Result<Option<Received>, Fault> {
        // A child that had the file would keep the memory after the peer's death.
        without_forks(|| self.receive())
    }

    pub(crate) async fn receive_file(&self) -> Result<Received, Fault> {
        loop {
            match self.try_receive_file()? {
                Some(received) => return Ok(received),
                None => executor::until(self.readable()).await,
            }
        }
    }

    fn receive(&self) -> Result<Option<Received>, Fault> {
        let mut words = [[0; 8]; 3];
        let file = match rights::receive(self.inner().as_fd(), words.as_flattened_mut()) {
            Ok((1.., file)) => file,
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            Err(errno @ Errno::ENOBUFS) => {
                return Err(because("no fd is free; raise `ulimit -n`")(errno));
            }
            _ => return Err(GONE),
        };
        Ok(Some((Message::decode(words).ok_or(GARBLED)?, file.map(|it| Private::new(it.into())))))
    }

    /// Whether the other end sends no more.
    pub(crate) fn has_hung_up(&self) -> bool {
        self.has_event(PollFlags::from_bits_retain(libc::POLLRDHUP))
    }

    /// Whether the other end has closed its socket. A process that dies does so only after its last
    /// thread has stopped, so it copies nothing any more.
    pub(crate) fn is_closed(&self) -> bool {
        self.has_event(PollFlags::empty())
    }

    fn has_event(&self, events: PollFlags) -> bool {
        poll(&mut [PollFd::new(self.inner().as_fd(), events)], PollTimeout::ZERO) == Ok(1)
    }

    /// Has the other end find the socket closed. This end can still tell when that one hangs up.
    pub(crate) fn stop_sending(&self) {
        let _ = self.inner().shutdown(Shutdown::Write);
    }

    /// Ends both directions, which wakes whoever waits on this end.
    pub(crate) fn shut_down(&self) {
        let _ = self.inner().shutdown(Shutdown::Both);
    }
}

impl Drop for Socket {
    /// To close a socket also closes the files in its unread messages. Another user may have sent
    /// one whose closing waits, such as a TCP socket with `SO_LINGER`, so a thread does it.
    fn drop(&mut self) {
        if self.same_user_pid.is_none() {
            self.shut_down();
            let socket = self.inner.take();
            CLOSING_COUNT.fetch_add(1, Relaxed);
            let close = move || {
                drop(socket);
                CLOSING_COUNT.fetch_sub(1, Relaxed);
            };
            if spawn("kvferry-close", close).is_err() {
                CLOSING_COUNT.fetch_sub(1, Relaxed);
            }
        }
    }
}

fn same_user_pid(socket: &socket2::Socket) -> Option<u32> {
    let peer = getsockopt(socket, PeerCredentials).ok()?;
    let maps_every_user = || {
        let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        map.split_whitespace().eq(["0", "0", "4294967295"])
    };
    let is_same_user =
        peer.uid() == geteuid().as_raw() && (peer.uid() != UNMAPPED_USER || maps_every_user());
    is_same_user.then(|| peer.pid().cast_unsigned())
}
