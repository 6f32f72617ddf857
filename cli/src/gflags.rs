//! Taking flags as Mooncake's servers do: `-a=b`, `--a b`, `--a` and `--noa` for a switch, a dash
//! for an underscore, and the same names in the file of `--config_path`.

use anyhow::{Context, Result, anyhow, bail};
use clap::{Arg, Command};
use serde_norway::Value;
use std::{collections::BTreeMap, ffi::OsString, fs};

const CONFIG_PATH: &str = "config_path";
/// What marks a flag as a switch.
pub(crate) const SWITCH: &str = "BOOL";

/// `arguments` as `command` parses them. Those that it lacks are left out, with a warning.
pub(crate) fn translate(command: &Command, arguments: &[OsString]) -> Result<Vec<String>> {
    let text = |it: &OsString| it.to_str().map(str::to_owned).context("a flag is not UTF-8 text");
    let given = split(command, arguments.iter().map(text).collect::<Result<_>>()?)?;
    let path = given.iter().rfind(|(name, _)| name == CONFIG_PATH && find(command, name).is_some());
    let read =
        |path: &str| read_file(path).with_context(|| format!("cannot use the file {path:?}"));
    let from_file = path.map(|flag| &*flag.1).filter(|path| !path.is_empty()).map(read);

    let mut flags = Vec::new();
    for (name, value) in from_file.transpose()?.into_iter().flatten().chain(given) {
        match find(command, &name) {
            Some(_) => flags.push(format!("--{name}={}", value.trim())),
            None if matches!(&*name, "h" | "help") => return Ok(vec!["--help".into()]),
            None if name == "version" => return Ok(vec!["--version".into()]),
            None if value.is_empty() || name.starts_with("enable_") && value == "false" => {}
            None => log::warn!("the flag {name:?} is not provided, and has no effect"),
        }
    }
    Ok(flags)
}

fn split(command: &Command, words: Vec<String>) -> Result<Vec<(String, String)>> {
    let is_switch = |flag: &Arg| flag.get_value_names().is_some_and(|names| names[0] == SWITCH);
    let (mut words, mut flags) = (words.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-') else { bail!("{word:?} is no flag; try --help") };
        let (name, value) = flag.split_once('=').map_or((flag, None), |it| (it.0, Some(it.1)));
        let name = name.trim_start_matches('-').replace('-', "_");
        let negated = name.strip_prefix("no").filter(|it| find(command, it).is_some_and(is_switch));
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

/// Reads the flags in a YAML file, which may also be JSON.
fn read_file(path: &str) -> Result<Vec<(String, String)>> {
    let text = fs::read_to_string(path)?;
    let table: BTreeMap<String, Value> =
        serde_norway::from_str(text.trim_start_matches('\u{feff}'))?;
    let flag = |(name, value): (String, Value)| {
        let value = match value {
            Value::Null => return None,
            Value::Bool(switch) => switch.to_string(),
            Value::Number(number) => number.to_string(),
            Value::String(text) => text,
            _ => return Some(Err(anyhow!("{name:?} must have a single value"))),
        };
        Some(Ok((name.trim().replace('-', "_"), value)))
    };
    table.into_iter().filter_map(flag).collect()
}
