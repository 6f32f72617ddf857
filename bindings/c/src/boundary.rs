//! What happens to failures and panics on their way out to C.

use std::{
    cell::RefCell,
    ffi::c_int,
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Once,
    time::{Duration, Instant},
};

/// Mooncake's code for a wrong argument, and for any failure that has no other.
pub(crate) const FAILURE: c_int = -1;
/// A thread logs the same cause at most once in this time. Calls fail at once during an outage, and
/// would flood the log.
const REPEAT_PAUSE: Duration = Duration::from_secs(1);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) struct Failure {
    /// The code to return, which is negative.
    pub(crate) code: c_int,
    /// The text to log, or `None` for a failure that is too usual to log.
    pub(crate) cause: Option<String>,
}

impl Failure {
    pub(crate) fn new(code: c_int, cause: impl Display) -> Self {
        Self { code, cause: Some(cause.to_string()) }
    }

    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self::new(FAILURE, cause)
    }

    /// Logs the failure's cause, and returns its code.
    pub(crate) fn report(self) -> c_int {
        thread_local!(static LAST: RefCell<Option<(String, Instant)>> = const { RefCell::new(None) });
        let Some(cause) = self.cause else { return self.code };
        // `try_with`, since a call from an exit handler comes after `LAST` is destroyed.
        let is_repeat = LAST.try_with(|last| {
            let mut last = last.borrow_mut();
            last.take_if(|(text, time)| *text != cause || time.elapsed() > REPEAT_PAUSE);
            let is_repeat = last.is_some();
            last.get_or_insert_with(|| (cause.clone(), Instant::now()));
            is_repeat
        });
        if is_repeat != Ok(true) {
            log::error!("{cause}");
        }
        self.code
    }
}

/// What `work` gives, or else the code of its failure or its panic, which is logged.
pub(crate) fn call<T>(work: impl FnOnce() -> Result<T>) -> std::result::Result<T, c_int> {
    static LOGGER: Once = Once::new();
    let reported = || {
        LOGGER.call_once(|| kvferry_cli::log_to_stderr().unwrap_or_else(|e| log::error!("{e}")));
        work().map_err(Failure::report)
    };
    catch_unwind(AssertUnwindSafe(reported)).unwrap_or(Err(FAILURE))
}

/// Runs `work`, and returns 0 or a negative code.
pub(crate) fn code(work: impl FnOnce() -> Result<()>) -> c_int {
    call(work).err().unwrap_or(0)
}

/// Runs `work` for a function whose codes Mooncake returns without their sign.
pub(crate) fn positive_code(work: impl FnOnce() -> Result<()>) -> c_int {
    -code(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_becomes_a_code() {
        assert_eq!(code(|| panic!("a broken invariant")), -1);
        assert_eq!(positive_code(|| panic!("a broken invariant")), 1);
        assert_eq!(code(|| Ok(())), 0);
    }
}
