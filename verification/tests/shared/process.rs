//! Stands in for `kvferry_os::process`: a process that never forks.

#[derive(Clone, Copy)]
pub(crate) struct Owner;

impl Owner {
    pub(crate) fn this_process() -> Self {
        Self
    }

    pub(crate) fn check(self) -> kvferry_hal::Result<()> {
        Ok(())
    }
}
