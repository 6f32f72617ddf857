//! What a lane or a task sleeps on.

/// An event on a file descriptor. It is valid until the lane that gave it is polled or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// A file descriptor.
    pub fd: i32,
    /// Wake when the fd can be read.
    pub readable: bool,
    /// Wake when the fd can be written.
    pub writable: bool,
}

impl Wait {
    /// No fd: the lane calls the waker that it was given instead.
    pub const NOTHING: Self = Self { fd: -1, readable: false, writable: false };

    /// Until `fd` can be read.
    pub const fn readable(fd: i32) -> Self {
        Self { fd, readable: true, writable: false }
    }

    /// Until `fd` can be written.
    pub const fn writable(fd: i32) -> Self {
        Self { fd, readable: false, writable: true }
    }
}
