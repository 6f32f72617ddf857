//! `kvferry status --watch`.

use super::{
    connect,
    report::{self, Rates},
};
use crate::text::plain;
use anyhow::Result;
use console::{Term, truncate_str};
use kvferry_store::internal::Summary;
use serde_json::json;
use std::{
    collections::VecDeque,
    io, thread,
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_secs(1);
/// The rates are means over this many periods.
const PERIOD_COUNT: usize = 5;

/// Fails if the master does not answer at the start. Later outages are only shown.
pub(super) fn run(master: &str, is_json: bool) -> Result<()> {
    let (store, terminal) = (connect(master)?, Term::buffered_stdout());
    let mut recent = VecDeque::<(Instant, Summary)>::new();
    loop {
        let lines = match store.summary() {
            Ok(pool) => {
                recent.retain(|(_, earlier)| earlier.epoch == pool.epoch);
                let rates = recent.front().map(|(at, it)| Rates::between(it, &pool, at.elapsed()));
                let lines = match is_json {
                    true => vec![report::json(&pool, rates.as_ref()).to_string()],
                    false => report::lines(&pool, rates.as_ref()),
                };
                if recent.len() == PERIOD_COUNT {
                    recent.pop_front();
                }
                recent.push_back((Instant::now(), pool));
                lines
            }
            Err(error) if is_json => vec![json!({"error": error.to_string()}).to_string()],
            Err(error) => vec![plain(&error.to_string())],
        };
        if is_json {
            terminal.write_line(&lines.concat())?;
        } else if terminal.is_term() {
            redraw(&terminal, lines)?;
        } else {
            terminal.write_line(&(lines.join("\n") + "\n"))?;
        }
        terminal.flush()?;
        thread::sleep(PERIOD);
    }
}

/// Leaves out the last holders if the screen is too short, so that the totals stay in view.
fn redraw(terminal: &Term, mut lines: Vec<String>) -> io::Result<()> {
    let (height, width) = terminal.size();
    let shown_count = usize::from(height).saturating_sub(2);
    if lines.len() > shown_count + 1 {
        let hidden_count = lines.split_off(shown_count).len();
        lines.push(format!("  and {hidden_count} more lines"));
    }
    terminal.clear_screen()?;
    // A lone line is an error, and is shown whole.
    let width = if lines.len() == 1 { usize::MAX } else { width.into() };
    lines.iter().try_for_each(|line| terminal.write_line(&truncate_str(line, width, "…")))
}
