//! The calls that only ask the master.

use super::{Member, mooncake_store_t};
use crate::{
    boundary::{Failure, Result, call, code},
    pointers::{Text, fill, list, room},
};
use std::{ffi::c_int, iter};

/// 1 if the key has an object, which is then leased, 0 if not, or a negative code.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_is_exist(store: mooncake_store_t, key: Text<'_>) -> c_int {
    let find = || Ok(Member::of(store)?.store.exists(&[key.bytes("key")?])? == [true]);
    call(find).map_or_else(|code| code, c_int::from)
}

/// Answers as `mooncake_store_is_exist` for each key. Like every batch call, this gives 0 once it
/// has filled `results_out`.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_batch_is_exist(
    store: mooncake_store_t,
    keys: *mut Text<'_>,
    count: usize,
    results_out: *mut c_int,
) -> c_int {
    code(|| {
        // SAFETY: the caller vouches for its lists.
        let (keys, results) = unsafe {
            (list(keys, count, "list of keys")?, room(results_out, count, "list of results")?)
        };
        let keys = keys.iter().map(|key| key.bytes("key")).collect::<Result<Vec<_>>>()?;
        match Member::of(store)?.store.look_up(&keys) {
            Ok(answers) => {
                let failure = answers.iter().find_map(|it| it.clone().err());
                let code = failure.map_or(0, |error| Failure::from(error).report());
                fill(results, answers.into_iter().map(|it| it.map_or(code, c_int::from)));
            }
            Err(error) => fill(results, iter::repeat(Failure::from(error).report())),
        }
        Ok(())
    })
}

/// The length of the key's object, or a negative code: -704 if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_get_size(store: mooncake_store_t, key: Text<'_>) -> i64 {
    number(|| Ok(Member::of(store)?.store.describe(&[key.bytes("key")?])?.remove(0)?.len))
}

/// Removes an object. A leased one needs `force`, and otherwise gives -706.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_remove(
    store: mooncake_store_t,
    key: Text<'_>,
    force: c_int,
) -> c_int {
    code(|| Ok(Member::of(store)?.store.remove(&[key.bytes("key")?], force != 0)?.remove(0)?))
}

/// Removes the objects in whose keys `pattern` finds a match, and gives their number.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_remove_by_regex(
    store: mooncake_store_t,
    pattern: Text<'_>,
    force: c_int,
) -> i64 {
    number(|| {
        let pattern = Some(pattern.get("pattern")?);
        Ok(Member::of(store)?.store.remove_matching(pattern, force != 0)?)
    })
}

/// Removes all objects, and gives their number.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_remove_all(store: mooncake_store_t, force: c_int) -> i64 {
    number(|| Ok(Member::of(store)?.store.remove_matching(None, force != 0)?))
}

/// What `work` gives, or a negative code.
pub(super) fn number(work: impl FnOnce() -> Result<u64>) -> i64 {
    call(|| work()?.try_into().map_err(Failure::invalid)).unwrap_or_else(i64::from)
}
