//! A store's settings, as vLLM, SGLang and LMCache keep them.

use super::{
    Arguments,
    report::{Level, Report},
};
use anyhow::{Context, Result, bail};
use kvferry::ByteSize;
use serde_json::{Map, Value};
use std::{fs, path::Path};

const SEGMENT_LEN_MIN: u64 = 1 << 20;

struct Settings(Map<String, Value>);

/// Fills in what the flags leave open. Returns whether a server with that file lends memory.
pub(super) fn apply(report: &mut Report, arguments: &mut Arguments) -> bool {
    let Some(path) = arguments.config.clone() else { return false };
    let lends = Settings::read(&path).and_then(|settings| settings.apply(report, arguments));
    match &lends {
        Ok(_) => report.add("config", Level::Ok, format!("{path:?} is well formed")),
        Err(error) => {
            report.add("config", Level::Failure, format!("cannot use {path:?}: {error:#}"))
        }
    }
    lends.unwrap_or(false)
}

impl Settings {
    fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let text = text.trim_start_matches('\u{feff}');
        // The clients' own parsers of JSON take no YAML.
        let all = match text.trim_start().starts_with('{') {
            true => serde_json::from_str(text)?,
            false => serde_norway::from_str(text)?,
        };
        // The parsers' own errors would quote the file, and a wrong one may hold secrets.
        let Value::Object(mut all) = all else { bail!("it is no table of JSON or YAML") };
        if let Some(Value::Object(extra)) = all.remove("extra_config") {
            all = extra;
        }
        Ok(Self(all))
    }

    /// The first of `names` that has a value. LMCache may put `mooncake_` before any.
    fn text(&self, names: &[&str]) -> Option<String> {
        let spellings = names.iter().flat_map(|&name| [format!("mooncake_{name}"), name.into()]);
        let text = |name| match self.0.get(&name)? {
            Value::Null => None,
            Value::String(text) => Some(text.trim().to_owned()).filter(|text| !text.is_empty()),
            other => Some(other.to_string()),
        };
        spellings.filter_map(text).next()
    }

    fn size(&self, name: &str) -> Result<Option<u64>> {
        let parse = |text: String| text.parse().with_context(|| format!("{name} is {text:?}"));
        Ok(self.text(&[name]).map(parse).transpose()?.map(|ByteSize(len)| len))
    }

    fn apply(&self, report: &mut Report, arguments: &mut Arguments) -> Result<bool> {
        let segment_len = self.size("global_segment_size")?;
        self.size("local_buffer_size")?;
        if let Some(len @ 1..SEGMENT_LEN_MIN) = segment_len {
            bail!("global_segment_size is {len} bytes; give 0, or at least 1 MiB, as in \"4GB\"");
        }
        if let Some(tenant) = self.text(&["tenant_id"]).filter(|tenant| tenant != "default") {
            bail!("tenant_id is {tenant:?}, but tenants are not provided; run a pool for each");
        }
        if self.text(&["enable_ssd_offload"]).is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            report.add("config", Level::Warning, "enable_ssd_offload is not provided; remove it");
        }
        let protocol = self.text(&["protocol"]).map(|name| name.parse()).transpose()?;
        let Arguments { master, metadata, devices, .. } = arguments;
        *master = master.take().or(self.text(&["master_server_address", "master_server_addr"]));
        *metadata = metadata.take().or(self.text(&["metadata_server"]));
        // SGLang may have a table there, with the NICs of each rank.
        let named = self.text(&["device_name", "rdma_devices"]).filter(|it| !it.starts_with('{'));
        *devices = devices.take().or(named);
        if master.is_none() && self.text(&["client_server_address"]).is_none() {
            bail!("it names no master; add master_server_address");
        }
        arguments.protocol = arguments.protocol.or(protocol);
        Ok(segment_len != Some(0))
    }
}
