//! Whose package `import mooncake` gives.

use super::report::{Level, Report};
use serde::Deserialize;
use std::{ffi::OsString, process::Command};

/// This script imports no module of Mooncake's, since those may be broken.
const SCRIPT: &str = "
import importlib.metadata as metadata, importlib.util, json, os, sys
def origin(name):
    spec = importlib.util.find_spec(name)
    return spec and (spec.origin or str(spec.submodule_search_locations))
ours, found, missing = origin('kvferry'), origin('mooncake'), []
for wheel in metadata.distributions(name='kvferry'):
    listed = [line.rsplit(',', 2)[0] for line in (wheel.read_text('RECORD') or '').splitlines()]
    missing += [os.path.basename(it) for it in listed if '/bin/' in it and not wheel.locate_file(it).exists()]
is_ours = bool(found) and os.path.isfile(found) and b'kvferry' in open(found, 'rb').read()
print(json.dumps(dict(python=sys.executable, has_wheel=bool(ours), found=found, is_ours=is_ours, missing=missing)))
";
const REINSTALL: &str = "run `pip install --force-reinstall --no-deps` on kvferry";

#[derive(Deserialize)]
struct Packages {
    python: String,
    has_wheel: bool,
    /// The file that `import mooncake` would run.
    found: Option<String>,
    is_ours: bool,
    /// Our programs that are no longer there.
    missing: Vec<String>,
}

/// Asks the interpreter that runs this program, or else the one on the path.
pub(super) fn check(report: &mut Report, launcher: &[OsString]) {
    let python = if let [python, _, ..] = launcher { python.clone() } else { "python3".into() };
    let output = Command::new(python).args(["-c", SCRIPT]).output().ok();
    let Some(Packages { python, has_wheel, found, is_ours, missing }) =
        output.and_then(|it| serde_json::from_slice(&it.stdout).ok())
    else {
        return report.add("python", Level::Note, "there is no python3 to ask");
    };
    let (level, text) = match found {
        _ if !has_wheel => (Level::Note, format!("{python} lacks the kvferry wheel")),
        _ if is_ours => (Level::Ok, format!("`import mooncake` gives kvferry in {python}")),
        Some(found) => {
            let remedy =
                format!("unset KVFERRY_AS_MOONCAKE, or take that off the path, or {REINSTALL}");
            (
                Level::Failure,
                format!("`import mooncake` gives {found:?}, and not kvferry; {remedy}"),
            )
        }
        None => (Level::Failure, format!("`import mooncake` finds nothing; {REINSTALL}")),
    };
    report.add("python", level, text);
    if !missing.is_empty() {
        let text =
            format!("{} went when another wheel was uninstalled; {REINSTALL}", missing.join(", "));
        report.add("python", Level::Failure, text);
    }
}
