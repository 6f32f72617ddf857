//! Taking flags as Mooncake's servers do: `-a=b`, `--a b`, `--a` and `--noa` for a switch, a dash
//! for an underscore, and the same names in the file of `--config_path`.

use crate::{settings_file, unused};
use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command};
use std::ffi::OsString;

const CONFIG_PATH: &str = "config_path";
/// What marks a flag as a switch.
pub(crate) const SWITCH: &str = "BOOL";

/// `arguments` as `command` parses them. Mooncake's flags that it lacks are left out, with a
/// warning.
pub(crate) fn translate(command: &Command, arguments: &[OsString]) -> Result<Vec<String>> {
    let text = |it: &OsString| it.to_str().map(str::to_owned).context("a flag is not UTF-8 text");
    let given = split(command, arguments.iter().map(text).collect::<Result<_>>()?)?;
    let path = given.iter().rfind(|(name, _)| name == CONFIG_PATH && find(command, name).is_some());
    let from_file = path.map(|flag| &*flag.1).filter(|path| !path.is_empty()).map(read_file);

    let (mut flags, mut without_effect) = (Vec::new(), Vec::new());
    for (name, value) in from_file.transpose()?.into_iter().flatten().chain(given) {
        if matches!(&*name, "h" | "help" | "helpfull" | "helpshort") {
            return Ok(vec!["--help".into()]);
        } else if name == "version" {
            return Ok(vec!["--version".into()]);
        } else if find(command, &name).is_some() || !unused::is_unused_flag(&name) {
            // For a flag that nobody has, the parser's error suggests the right one.
            flags.push(format!("--{name}={}", value.trim()));
        } else if !(value.is_empty()
            || name.starts_with("enable_") && value == "false"
            || without_effect.contains(&name))
        {
            without_effect.push(name);
        }
    }
    unused::warn(&without_effect);
    Ok(flags)
}

fn split(command: &Command, words: Vec<String>) -> Result<Vec<(String, String)>> {
    let is_switch = |flag: &Arg| flag.get_value_names().is_some_and(|names| names[0] == SWITCH);
    let (mut words, mut flags) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-') else { bail!("{word:?} is no flag; try --help") };
        let (name, value) = flag.split_once('=').map_or((flag, None), |it| (it.0, Some(it.1)));
        let name = name.trim_start_matches('-').replace('-', "_");
        let may_negate =
            |it: &&str| find(command, it).map_or(unused::is_unused_flag(it), is_switch);
        let negated = name.strip_prefix("no").filter(may_negate);
        flags.push(match (value, negated) {
            (Some(value), _) => (name, value.into()),
            (None, Some(switch)) => (switch.into(), "false".into()),
            (None, None) => {
                let needs_value = find(command, &name).is_some_and(|flag| !is_switch(flag));
                match words.next_if(|next| !next.starts_with('-')) {
                    None if needs_value => bail!("--{name} needs a value"),
                    value => (name, value.unwrap_or("true".into())),
                }
            }
        });
    }
    Ok(flags)
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_called = |flag: &&Arg| {
        flag.get_long() == Some(name) || flag.get_all_aliases().is_some_and(|it| it.contains(&name))
    };
    command.get_arguments().find(is_called)
}

fn read_file(path: &str) -> Result<Vec<(String, String)>> {
    let mut flags = Vec::new();
    for (name, value) in settings_file::read(path.as_ref())
        .with_context(|| format!("cannot use the file {path:?}"))?
    {
        ensure!(
            !value.is_array() && !value.is_object(),
            "{name:?} in {path:?} must have a single value"
        );
        flags.extend(
            settings_file::text_of(&value).map(|value| (name.trim().replace('-', "_"), value)),
        );
    }
    Ok(flags)
}
