//! Names and figures, for people to read.

use indicatif::HumanBytes;
use std::time::Duration;

/// Escapes `text`, so that it stays on one line and does nothing to a terminal.
pub(crate) fn plain(text: &str) -> String {
    let mut line = String::new();
    for letter in text.chars() {
        if letter.is_control() { line.extend(letter.escape_default()) } else { line.push(letter) }
    }
    line
}

/// Such as `1.00 MiB of 4.00 MiB (25.0%)`.
pub(crate) fn fill(used: u64, capacity: u64) -> String {
    format!("{} of {} ({})", HumanBytes(used), HumanBytes(capacity), percentage(used, capacity))
}

pub(crate) fn percentage(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A percentile in seconds. `sorted` must not be empty.
pub(crate) fn percentile(sorted: &[Duration], percent: usize) -> f64 {
    sorted[(sorted.len() - 1) * percent / 100].as_secs_f64()
}
