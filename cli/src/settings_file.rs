//! Reading a file of settings, in JSON or YAML.

use anyhow::{Result, bail};
use json_comments::StripComments;
use serde_json::{Map, Value};
use std::{fs, path::Path};

/// The file's one table. As in Mooncake, JSON may have comments.
pub(crate) fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = fs::read_to_string(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let all = match text.trim_start().starts_with(['{', '/']) {
        true => serde_json::from_reader(StripComments::new(text.as_bytes()))?,
        false => serde_norway::from_str(text)?,
    };
    match all {
        Value::Object(all) => Ok(all),
        Value::Null => Ok(Map::new()),
        // The parsers' own errors would quote the file, and a wrong one may hold secrets.
        _ => bail!("it is no table of JSON or YAML"),
    }
}

/// A value as it would be typed, or `None` for null. `50051.0` is `50051`.
pub(crate) fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) if number.is_f64() => number.as_f64().map(|it| it.to_string()),
        other => Some(other.to_string()),
    }
}
