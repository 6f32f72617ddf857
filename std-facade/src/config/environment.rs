//! Reading variables as people really set them.

use crate::{Error, Result};

/// `text`, less the space and the pair of quotes that env files pass on.
pub(crate) fn unquote(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text).trim()
}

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
}
