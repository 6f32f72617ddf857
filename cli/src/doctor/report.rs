//! What the doctor has found.

use crate::text::plain;
use serde::Serialize;
use serde_json::{Value, json};
use std::fmt::{self, Display};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Ok,
    /// A fact, such as that optional hardware is missing.
    Note,
    /// Something works, but worse than it could.
    Warning,
    Failure,
}

#[derive(Default)]
pub(super) struct Report(Vec<Finding>);

#[derive(Serialize)]
struct Finding {
    subject: &'static str,
    level: Level,
    text: String,
}

impl Report {
    /// The `text` of a warning or a failure ends in its remedy.
    pub(super) fn add(&mut self, subject: &'static str, level: Level, text: impl Display) {
        self.0.push(Finding { subject, level, text: text.to_string() });
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.0.iter().all(|finding| finding.level != Level::Failure)
    }

    pub(super) fn json(&self) -> Value {
        json!({"healthy": self.is_healthy(), "findings": self.0})
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |Finding { subject, level, text }: &Finding| {
            let level = ["ok", "note", "WARNING", "FAILURE"][*level as usize];
            format!("{level:<8}{subject:<10}{}", plain(text))
        };
        f.write_str(&self.0.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
