//! A store's settings, as vLLM, SGLang and LMCache keep them.

use super::{
    Arguments,
    report::{Level, Report},
};
use crate::{
    settings_file,
    store_settings::{self, Setting, is_possible_segment_len},
};
use anyhow::{Result, bail};
use kvferry_store::Tenant;
use serde_json::{Map, Value};
use std::path::Path;

struct Settings(Map<String, Value>);

/// Fills in what the flags leave open. Returns whether a server with that file lends memory.
pub(super) fn apply(report: &mut Report, arguments: &mut Arguments) -> bool {
    let Some(path) = arguments.config.clone() else { return false };
    let lends = Settings::read(&path).and_then(|settings| settings.apply(arguments));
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
        let mut all = settings_file::read(path)?;
        if let Some(Value::Object(extra)) = all.remove("extra_config") {
            all = extra;
        }
        Ok(Self(all))
    }

    /// The value under either name of a setting. LMCache may put `mooncake_` before any.
    fn text(&self, name: &str) -> Option<String> {
        let names = [name, Setting::named(name).map_or(name, |setting| setting.keyword)];
        let spellings = names.iter().flat_map(|&name| [format!("mooncake_{name}"), name.into()]);
        let text =
            |name| settings_file::text_of(self.0.get(&name)?).filter(|text| !text.is_empty());
        spellings.filter_map(text).next()
    }

    fn parse(&self, name: &str) -> Result<Option<store_settings::Value>> {
        Setting::named(name).zip(self.text(name)).map(|(it, text)| it.parse(&text)).transpose()
    }

    fn apply(&self, arguments: &mut Arguments) -> Result<bool> {
        use store_settings::Value::{Number, Switch};
        let segment_len = self.parse("global_segment_size")?;
        self.parse("local_buffer_size")?;
        if let Some(Number(len)) = segment_len
            && !is_possible_segment_len(len)
        {
            bail!("global_segment_size is {len} bytes; give 0, or at least 1 MiB, as in \"4GB\"");
        }
        Tenant::new(&self.text("tenant_id").unwrap_or_default())?;
        if self.parse("enable_ssd_offload")? == Some(Switch(true)) {
            let disk = store_settings::disk(self.text("ssd_offload_path").map(Into::into))?;
            arguments.disk.get_or_insert(disk.folder);
        }
        let protocol = self.text("protocol").map(|name| name.parse()).transpose()?;
        let Arguments { master, metadata, devices, .. } = arguments;
        *master = master.take().or(self.text("master_server_address"));
        *metadata = metadata.take().or(self.text("metadata_server"));
        // SGLang may have a table there, with the NICs of each rank.
        let named = self.text("device_name").filter(|it| !it.starts_with('{'));
        *devices = devices.take().or(named);
        if master.is_none() && self.text("client_server_address").is_none() {
            bail!("it names no master; add master_server_address");
        }
        arguments.protocol = arguments.protocol.or(protocol);
        Ok(segment_len != Some(Number(0)))
    }
}
