//! The log on standard error. It takes no lock, since a forked child could inherit one held.

use log::{Log, Metadata, Record};
use std::time::SystemTime;

struct Stderr;

/// Sends the engine's log to standard error, at the level of `KVFERRY_LOG`.
pub fn log_to_stderr() -> kvferry::Result<()> {
    // This fails only if a logger is installed already, which then stays.
    let _ = log::set_logger(&Stderr);
    let level = kvferry::internal::log_level(log::LevelFilter::Warn);
    log::set_max_level(*level.as_ref().unwrap_or(&log::LevelFilter::Warn));
    level.map(drop)
}

impl Log for Stderr {
    /// The client libraries' logs are left out, since they may quote credentials.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("kvferry")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line = format!("[{time} {} kvferry] {}\n", record.level(), record.args());
        // There is nowhere to report a failure.
        let _ = nix::unistd::write(std::io::stderr(), line.as_bytes());
    }

    fn flush(&self) {}
}
