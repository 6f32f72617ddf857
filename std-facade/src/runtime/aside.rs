//! Calls that block and cannot be interrupted.

use super::Answer;
use crate::{Error, ErrorKind, Result};
use kvferry_os::panic::spawn;
use std::sync::mpsc;

/// Gives `work` a thread of its own, which the task can walk away from.
pub(crate) async fn aside<T: Send + 'static>(
    thread_name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let ((announce, done), (give, result)) = (Answer::expect(), mpsc::channel());
    let thread = spawn(thread_name, move || {
        let _ = give.send(work());
        announce(());
    });
    thread.map_err(|error| Error::os(ErrorKind::Exhausted, "no thread to spare", error))?;
    done.get().await;
    result.recv().expect("it was sent before it was announced")
}
