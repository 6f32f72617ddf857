//! The patterns by which keys are removed, and the bounds on the time that they take.

use super::invalid;
use crate::{protocol::Outcome, tenant};

const TEXT_LEN_MAX: usize = 64 << 10;
/// Matching may take time for each state of a pattern, of which this allows some thousands.
const SIZE_MAX: usize = 512 << 10;
/// How often the search in one key may go back, with a pattern that has look-around or
/// backreferences.
const BACKTRACK_COUNT_MAX: usize = 100_000;
/// A byte takes about this many times as long with such a pattern.
const BACKTRACKING_EFFORT: usize = 16;

/// Picks keys of one tenant.
pub(super) struct Pattern {
    tenant: Box<str>,
    text: Option<Box<str>>,
    matcher: Matcher,
}

enum Matcher {
    All,
    /// Takes a time that is linear in the key.
    Automaton(regex::bytes::Regex),
    Backtracking(fancy_regex::Regex),
}

impl Pattern {
    /// `tenant` is an id. With no `text`, all that tenant's keys match.
    pub(super) fn compile(tenant: &str, text: Option<&str>) -> Outcome<Self> {
        let matcher = match text {
            None => Matcher::All,
            Some(text) if text.len() > TEXT_LEN_MAX => {
                return Err(invalid("a pattern may have 64 KiB at most"));
            }
            Some(text) => compile(text)
                .map_err(|error| invalid(format!("the pattern is unusable: {error}")))?,
        };
        Ok(Self { tenant: tenant.into(), text: text.map(Box::from), matcher })
    }

    pub(super) fn is_of(&self, tenant: &str, text: Option<&str>) -> bool {
        (&*self.tenant, self.text.as_deref()) == (tenant, text)
    }

    /// Fails if the search takes too long.
    pub(super) fn matches(&self, scoped_key: &[u8]) -> Outcome<bool> {
        let (tenant, key) = tenant::split(scoped_key);
        match &self.matcher {
            _ if tenant != self.tenant.as_bytes() => Ok(false),
            Matcher::All => Ok(true),
            Matcher::Automaton(regex) => Ok(regex.is_match(key)),
            Matcher::Backtracking(regex) => {
                regex.is_match(&*String::from_utf8_lossy(key)).map_err(|_| {
                    invalid("the pattern takes too long on a key; write it without look-around")
                })
            }
        }
    }

    /// The work of matching a key, in bytes that an automaton reads.
    pub(super) fn effort(&self, key: &[u8]) -> usize {
        match self.matcher {
            Matcher::All => 0,
            Matcher::Automaton(_) => key.len(),
            Matcher::Backtracking(_) => BACKTRACKING_EFFORT * key.len(),
        }
    }
}

/// As in Mooncake, a pattern matches bytes, and its classes are ASCII.
fn compile(text: &str) -> Result<Matcher, String> {
    match regex::bytes::RegexBuilder::new(text).unicode(false).size_limit(SIZE_MAX).build() {
        Ok(regex) => Ok(Matcher::Automaton(regex)),
        Err(regex::Error::Syntax(_)) => {
            let mut builder = fancy_regex::RegexBuilder::new(text);
            builder.backtrack_limit(BACKTRACK_COUNT_MAX).delegate_size_limit(SIZE_MAX);
            builder.build().map(Matcher::Backtracking).map_err(|error| error.to_string())
        }
        Err(error) => Err(error.to_string()),
    }
}
