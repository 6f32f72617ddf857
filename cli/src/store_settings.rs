//! The settings of a store's client, as Mooncake's callers write them. `MooncakeConfig`, `setup`
//! and `kvferry doctor` all take their rules from here.

use anyhow::{Context, Result, bail};
use kvferry::{ByteSize, Config};
use kvferry_core::text::unquote;
use kvferry_store::{DiskConfig, internal::SEGMENT_LEN_MIN};
use std::{env, path::PathBuf, time::Duration};

/// Mooncake's `setup` tries this often, and each try takes about this long.
const SETUP_TRY_COUNT: u64 = 20;
const SETUP_TRY_TIME: Duration = Duration::from_millis(4500);
const OFFLOAD_PATH: &str = "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH";
const OFFLOAD_PATH_DEFAULT: &str = "/data/file_storage";

/// The rules for one setting.
pub struct Setting {
    /// The setting's name in a file, and in `MooncakeConfig`.
    pub name: &'static str,
    /// The setting's name as an argument of `setup`.
    pub keyword: &'static str,
    /// The environment variable that `MooncakeConfig` reads.
    pub variable: &'static str,
    kind: Kind,
    /// The default for each [`Source`], or `None` where the setting is required.
    defaults: [Option<&'static str>; 3],
}

/// Where settings come from. Mooncake has other defaults for each.
#[derive(Clone, Copy)]
pub enum Source {
    /// The JSON file of `MooncakeConfig`.
    File,
    /// The variables of `MooncakeConfig`.
    Environment,
    /// A dictionary that is given to `setup`.
    Setup,
}

/// A setting's value, once it is parsed.
#[derive(PartialEq)]
pub enum Value {
    /// A name, an address or a path.
    Text(String),
    /// A size in bytes, or a port.
    Number(u64),
    /// On or off.
    Switch(bool),
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    /// A text that must not be blank.
    Required,
    /// A required text, in any case.
    Protocol,
    Number,
    Switch,
}

/// Every setting, in the order of the fields of `MooncakeConfig`.
#[rustfmt::skip]
pub static SETTINGS: [Setting; 12] = [
    Setting::new("local_hostname", "MOONCAKE_LOCAL_HOSTNAME", Kind::Required, [None, Some("localhost"), None]),
    Setting::new("metadata_server", "MOONCAKE_TE_META_DATA_SERVER", Kind::Required, [None, Some("P2PHANDSHAKE"), None]),
    Setting::new("global_segment_size", "MOONCAKE_GLOBAL_SEGMENT_SIZE", Kind::Number, [Some("3200MB"), Some("3200MB"), Some("16MB")]),
    Setting::new("local_buffer_size", "MOONCAKE_LOCAL_BUFFER_SIZE", Kind::Number, [Some("1GB"), Some("1GB"), Some("16MB")]),
    Setting::new("protocol", "MOONCAKE_PROTOCOL", Kind::Protocol, [Some("tcp"); 3]),
    Setting::new("device_name", "MOONCAKE_DEVICE", Kind::Text, [Some(""); 3]).in_setup("rdma_devices"),
    Setting::new("master_server_address", "MOONCAKE_MASTER", Kind::Required, [None, None, Some("127.0.0.1:50051")]).in_setup("master_server_addr"),
    Setting::new("enable_ssd_offload", "MOONCAKE_OFFLOAD_ENABLED", Kind::Switch, [Some("off"); 3]),
    Setting::new("ssd_offload_path", OFFLOAD_PATH, Kind::Text, [Some(""); 3]),
    Setting::new("tenant_id", "MOONCAKE_TENANT_ID", Kind::Text, [Some("default"); 3]),
    Setting::new("enable_client_http_server", "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER", Kind::Switch, [Some("off"); 3]),
    Setting::new("client_http_port", "MOONCAKE_CLIENT_HTTP_PORT", Kind::Number, [Some("9300"); 3]),
];

impl Setting {
    const fn new(
        name: &'static str,
        variable: &'static str,
        kind: Kind,
        defaults: [Option<&'static str>; 3],
    ) -> Self {
        Self { name, keyword: name, variable, kind, defaults }
    }

    const fn in_setup(self, keyword: &'static str) -> Self {
        Self { keyword, ..self }
    }

    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| setting.name == name)
    }

    /// Whether only a string can be the value.
    pub fn is_text(&self) -> bool {
        !matches!(self.kind, Kind::Number | Kind::Switch)
    }

    /// The value if `source` leaves the setting out, or `None` if it must not.
    pub fn default_in(&self, source: Source) -> Option<Value> {
        self.parse(self.defaults[source as usize]?).ok()
    }

    /// Parses a value. An error names the setting.
    pub fn parse(&self, text: &str) -> Result<Value> {
        let (name, text) = (self.name, text.trim());
        Ok(match self.kind {
            Kind::Required | Kind::Protocol if text.is_empty() => {
                bail!("{name} is missing or blank")
            }
            Kind::Text | Kind::Required => Value::Text(text.into()),
            Kind::Protocol => Value::Text(text.to_lowercase()),
            Kind::Number => {
                let ByteSize(len) = text.parse().with_context(|| format!("{name} is {text:?}"))?;
                Value::Number(len)
            }
            Kind::Switch => match text.to_lowercase().as_str() {
                "true" | "1" | "yes" | "on" | "enable" => Value::Switch(true),
                "false" | "0" | "no" | "off" | "disable" | "" => Value::Switch(false),
                _ => bail!("{name} is {text:?}, which is neither true nor false"),
            },
        })
    }
}

/// Whether a client may ask to lend `len` bytes: none, or enough for a segment.
pub fn is_possible_segment_len(len: u64) -> bool {
    len == 0 || len >= SEGMENT_LEN_MIN
}

/// A disk in `folder`, or with none where Mooncake would have it, within the limits that the
/// environment sets.
pub fn disk(folder: Option<PathBuf>) -> Result<DiskConfig> {
    let folder = folder.or_else(|| variable(OFFLOAD_PATH).map(PathBuf::from));
    let mut disk = DiskConfig::new(folder.unwrap_or(OFFLOAD_PATH_DEFAULT.into()));
    let lens = [
        limit("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES")?,
        limit("MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE")?,
    ];
    disk.len = lens.into_iter().flatten().min();
    disk.object_count = limit("MOONCAKE_OFFLOAD_TOTAL_KEYS_LIMIT")?;
    disk.daily_write_len = limit("KVFERRY_DISK_DAILY_WRITES")?;
    Ok(disk)
}

/// How long `setup` waits for its master: as long as Mooncake's would, or a timeout that is set.
pub fn setup_timeout() -> Result<Duration> {
    let count = limit("MC_STORE_CLIENT_SETUP_RETRIES")?.unwrap_or(SETUP_TRY_COUNT);
    let time = SETUP_TRY_TIME * count.try_into().unwrap_or(u32::MAX);
    Ok(if variable("KVFERRY_TIMEOUT").is_some() {
        time.min(Config::new("")?.timeout)
    } else {
        time
    })
}

/// A blank variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(unquote(&env::var(name).ok()?).to_owned()).filter(|text| !text.is_empty())
}

/// A number or a size. As in Mooncake, zero asks for the default.
fn limit(name: &str) -> Result<Option<u64>> {
    let Some(text) = variable(name) else { return Ok(None) };
    let ByteSize(len) = text.parse().with_context(|| format!("{name} is {text:?}"))?;
    Ok(Some(len).filter(|&len| len > 0))
}
