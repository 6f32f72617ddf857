//! Reading variables as people really set them.

use kvferry_core::{size::ByteSize, text::unquote};
use kvferry_hal::{Error, Result};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(super) struct Environment<'a>(pub(super) &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub(super) const PROCESS: Environment<'static> =
        Environment(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into()));

    /// Mooncake's flags are on whatever their value.
    pub(super) fn is_set(self, name: &str) -> bool {
        (self.0)(name).is_some()
    }

    /// A blank variable counts as unset.
    pub(super) fn text(self, name: &str) -> Option<String> {
        Some(unquote(&(self.0)(name)?).to_owned()).filter(|text| !text.is_empty())
    }

    /// Not for secrets, since the error quotes the value.
    pub(super) fn get<T>(
        self,
        name: &str,
        expected: &str,
        parse: fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let malformed =
            |text| Error::invalid(format!("{name} is {text:?}, but must be {expected}"));
        self.text(name).map(|text| parse(&text).ok_or_else(|| malformed(text))).transpose()
    }

    pub(super) fn seconds(self, name: &str) -> Result<Option<Duration>> {
        self.get(name, "a number of seconds above 0", |text| {
            parse_seconds(text).filter(|time| !time.is_zero())
        })
    }

    pub(super) fn switch(self, name: &str) -> Result<Option<bool>> {
        self.get(name, "0 or 1", |text| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "on" | "yes" => Some(true),
            "0" | "false" | "off" | "no" => Some(false),
            _ => None,
        })
    }

    /// The length of a HugeTLB page, if a store is to use such pages.
    pub(super) fn huge_page_len(self) -> Result<Option<u64>> {
        if !self.is_set("MC_STORE_USE_HUGEPAGE") {
            return Ok(None);
        }
        let len = self.get("MC_STORE_HUGEPAGE_SIZE", "2MB, 512MB or 1GB", |text| {
            let ByteSize(len) = text.parse().ok()?;
            [2 << 20, 512 << 20, 1 << 30].contains(&len).then_some(len)
        })?;
        Ok(len.or(Some(2 << 20)))
    }

    pub(super) fn port(self, name: &str) -> Result<Option<u16>> {
        self.get(name, "a port from 1 to 65535", |text| text.parse().ok().filter(|&port| port > 0))
    }
}

pub(super) fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim_end_matches('s').trim_end().parse().ok()?).ok()
}
