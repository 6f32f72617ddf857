//! The patterns by which keys are removed, and the bounds on the time that they take.

use super::invalid;
use crate::{protocol::Outcome, tenant};

const TEXT_LEN_MAX: usize = 64 << 10;
/// Matching may take time for each state of a pattern, of which this allows some thousands.
const SIZE_MAX: usize = 512 << 10;
/// How often the search in one key may go back, with a pattern that has look-around or
/// backreferences.
const BACKTRACK_COUNT_MAX: usize = 100_000;
/// Nearly every key needs fewer than this, so a search is first tried with this bound.
const QUICK_BACKTRACK_COUNT_MAX: usize = 2000;
/// A byte takes about this many times as long with such a pattern, and so does a backtracking step.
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
    /// One pattern, under each of the two bounds.
    Backtracking {
        quick: fancy_regex::Regex,
        thorough: fancy_regex::Regex,
    },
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
        self.search(scoped_key).map(|(is_match, _)| is_match)
    }

    /// Works as `matches`, and also gives its effort, in bytes that an automaton would have read.
    pub(super) fn search(&self, scoped_key: &[u8]) -> Outcome<(bool, usize)> {
        let (tenant, key) = tenant::split(scoped_key);
        match &self.matcher {
            _ if tenant != self.tenant.as_bytes() => Ok((false, 0)),
            Matcher::All => Ok((true, 0)),
            Matcher::Automaton(regex) => Ok((regex.is_match(key), key.len())),
            Matcher::Backtracking { quick, thorough } => {
                let key = &*String::from_utf8_lossy(key);
                if let Ok(is_match) = quick.is_match(key) {
                    return Ok((
                        is_match,
                        BACKTRACKING_EFFORT * key.len() + QUICK_BACKTRACK_COUNT_MAX,
                    ));
                }
                let is_match = thorough.is_match(key).map_err(|_| {
                    invalid("the pattern takes too long on a key; write it without look-around")
                })?;
                Ok((is_match, BACKTRACKING_EFFORT * BACKTRACK_COUNT_MAX))
            }
        }
    }
}

/// As in Mooncake, a pattern matches bytes, and its classes are ASCII.
fn compile(text: &str) -> Result<Matcher, String> {
    match regex::bytes::RegexBuilder::new(text).unicode(false).size_limit(SIZE_MAX).build() {
        Ok(regex) => Ok(Matcher::Automaton(regex)),
        Err(regex::Error::Syntax(_)) => {
            let build = |backtrack_count_max| {
                let mut builder = fancy_regex::RegexBuilder::new(text);
                builder.backtrack_limit(backtrack_count_max).delegate_size_limit(SIZE_MAX);
                builder.build().map_err(|error| error.to_string())
            };
            Ok(Matcher::Backtracking {
                quick: build(QUICK_BACKTRACK_COUNT_MAX)?,
                thorough: build(BACKTRACK_COUNT_MAX)?,
            })
        }
        Err(error) => Err(error.to_string()),
    }
}
