//! Passing files over a Unix socket.

use nix::{
    cmsg_space,
    sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
};
use std::{
    io::{IoSlice, IoSliceMut},
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
};

/// The most files that the kernel lets one message have. With room for fewer, a peer could have the
/// message cut short, and the fds that did fit would stay open.
const FILE_COUNT_MAX: usize = 253;

/// Sends `bytes` as one message, with `file`. Like [`receive`], it waits only if `socket` blocks.
pub fn send(socket: BorrowedFd<'_>, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> nix::Result<()> {
    let fd = file.map(|file| file.as_raw_fd());
    let rights = fd.is_some().then_some(ControlMessage::ScmRights(fd.as_slice()));
    let (parts, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_NOSIGNAL);
    sendmsg::<()>(socket.as_raw_fd(), &parts, rights.as_slice(), flags, None).map(drop)
}

/// Receives one message into `bytes`. Gives its length, and its last file if it has any. The error
/// is `ENOBUFS` if no fd is free for a file.
pub fn receive(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> nix::Result<(usize, Option<OwnedFd>)> {
    let (mut parts, mut room) = ([IoSliceMut::new(bytes)], cmsg_space!([RawFd; FILE_COUNT_MAX]));
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut room), flags)?;
    let mut files = Vec::new();
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = part {
            // SAFETY: the kernel has just made these fds, for this message alone.
            files.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, files.pop()))
}
