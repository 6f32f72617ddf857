//! What a lane or a task sleeps on.

/// An event on a file descriptor. It is valid until the lane that gave it is polled or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    /// A file descriptor.
    pub handle: i32,
    /// Wake when the descriptor can be read.
    pub readable: bool,
    /// Wake when the descriptor can be written.
    pub writable: bool,
}

impl Wait {
    /// No descriptor: the lane calls the waker that it was given instead.
    pub const NOTHING: Self = Self { handle: -1, readable: false, writable: false };

    /// Until `handle` can be read.
    pub const fn readable(handle: i32) -> Self {
        Self { handle, readable: true, writable: false }
    }

    /// Until `handle` can be written.
    pub const fn writable(handle: i32) -> Self {
        Self { handle, readable: false, writable: true }
    }
}
