//! Whose package `import mooncake` finds.

use super::report::{Level, Report};
use serde::Deserialize;
use std::{ffi::OsString, process::Command};

/// This script imports neither package, since either may be broken.
const SCRIPT: &str = "
import importlib.metadata as metadata, importlib.util, json, os, sys
def folder(name):
    spec = importlib.util.find_spec(name)
    return spec and spec.origin and os.path.dirname(os.path.dirname(spec.origin))
names = {it.metadata['Name'] or '' for it in metadata.distributions()}
rivals = sorted(it for it in names if it.lower().replace('_', '-').startswith('mooncake-transfer'))
print(json.dumps(dict(python=sys.executable, ours=folder('kvferry'), found=folder('mooncake'), rivals=rivals)))
";

#[derive(Deserialize)]
struct Packages {
    python: String,
    ours: Option<String>,
    found: Option<String>,
    rivals: Vec<String>,
}

/// Asks the interpreter that runs this program, or else the one on the path.
pub(super) fn check(report: &mut Report, launcher: &[OsString]) {
    let python = if let [python, _, ..] = launcher { python.clone() } else { "python3".into() };
    let output = Command::new(python).args(["-c", SCRIPT]).output().ok();
    let Some(Packages { python, ours, found, rivals }) =
        output.and_then(|it| serde_json::from_slice(&it.stdout).ok())
    else {
        return report.add("python", Level::Note, "there is no python3 to ask");
    };
    let (level, text) = match (ours, found) {
        (_, _) if !rivals.is_empty() => {
            let rivals = rivals.join(" ");
            let remedy = format!("run `pip uninstall {rivals}`, and then install kvferry afresh");
            (
                Level::Warning,
                format!(
                    "{python} has Mooncake's wheel, whose files take the place of ours; {remedy}"
                ),
            )
        }
        (None, _) => (Level::Note, format!("{python} lacks the kvferry wheel")),
        (ours, found) if ours == found => {
            (Level::Ok, format!("`import mooncake` gives kvferry in {python}"))
        }
        (_, Some(found)) => (
            Level::Warning,
            format!("the `mooncake` in {found:?} shadows ours; remove it, or take it off the path"),
        ),
        (_, None) => (
            Level::Warning,
            "our `mooncake` was uninstalled with another wheel; install kvferry afresh".into(),
        ),
    };
    report.add("python", level, text);
}
