//! *Tenants*, each of which has a space of keys of its own in one pool.
//!
//! A client puts its tenant's name before each key and group, and master and holders keep those
//! *scoped* keys. Only what shows keys, matches them or counts by tenant takes them apart again.

use crate::{Error, Result};
use std::borrow::Cow;

/// This byte stands before and after the name. No text has it, so the default tenant's keys, which
/// are nearly always text, stay as they are.
const MARK: u8 = 0xff;
const NAME_LEN_MAX: usize = 255;
/// The most bytes that scoping adds to a key.
pub(crate) const SCOPE_LEN_MAX: usize = NAME_LEN_MAX + 2;

/// A tenant's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenant(String);

impl Tenant {
    const DEFAULT: &str = "default";

    /// An empty name is the default tenant's. Space around a name does not count.
    pub fn new(name: &str) -> Result<Self> {
        let name = name.trim();
        if name.starts_with('_') || name.contains(char::is_control) || name.len() > NAME_LEN_MAX {
            return Err(Error::invalid(format!(
                "tenant_id may have {NAME_LEN_MAX} bytes at most, no control character, and no _ at \
                 its start"
            )));
        }
        Ok(Self(if name == Self::DEFAULT { String::new() } else { name.into() }))
    }

    /// The name as it stands in scoped keys, which for the default tenant is empty.
    pub(crate) fn id(&self) -> &str {
        &self.0
    }

    /// What people call the tenant with this [`id`](Self::id).
    pub(crate) fn name_of(id: &[u8]) -> String {
        if id.is_empty() { Self::DEFAULT.into() } else { String::from_utf8_lossy(id).into() }
    }

    /// An empty key stays empty, since it is invalid, or stands for no group.
    pub(crate) fn scope<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        match key.first() {
            Some(&first) if first == MARK || !self.0.is_empty() => {
                [&[MARK], self.0.as_bytes(), &[MARK], key].concat().into()
            }
            _ => key.into(),
        }
    }
}

/// The id of a scoped key's tenant, and the key as its client gave it.
pub(crate) fn split(scoped: &[u8]) -> (&[u8], &[u8]) {
    let rest = scoped.strip_prefix(&[MARK]).unwrap_or_default();
    match rest.iter().take(NAME_LEN_MAX + 1).position(|&byte| byte == MARK) {
        Some(len) => (&rest[..len], &rest[len + 1..]),
        None => (&[], scoped),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_key_of_one_tenant_is_another_tenants() {
        let keys: [&[u8]; 5] = [b"k", b"\xff", b"\xffa\xffk", b"\xff\xffk", b"a\xffk"];
        for tenant in ["default", "a", "é"].map(|name| Tenant::new(name).unwrap()) {
            for key in keys {
                assert_eq!(split(&tenant.scope(key)), (tenant.id().as_bytes(), key));
            }
        }
    }
}
