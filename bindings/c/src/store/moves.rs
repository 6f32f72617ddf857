//! The calls that move objects' bytes.

use super::{
    INVALID, Member,
    lookups::number,
    mooncake_store_t,
    options::{mooncake_replicate_config_t, options_of},
};
use crate::{
    boundary::{Failure, Result, code},
    pointers::{Text, fill, list, room, span},
};
use kvferry::Span;
use kvferry_store::{Entry, PutOptions};
use std::{
    ffi::{c_int, c_void},
    slice,
};

/// A key, and the caller's buffer for its object. Only the caller's pointers go into one.
type Item<'a> = (&'a [u8], Span);

impl Member {
    fn check_registered(&self, items: &[Item<'_>]) -> Result<()> {
        let checked = self.engine.check_local(items.iter().map(|item| item.1));
        checked.map_err(|error| Failure::new(INVALID, error))
    }

    fn put(&self, items: &[Item<'_>], options: &PutOptions) -> Result<Vec<Result<()>>> {
        let _moving = self.moving.read();
        // SAFETY: the caller vouches for its buffers.
        let results = unsafe { self.store.put_many(&entries(items), options) }?;
        Ok(results.into_iter().map(|result| Ok(result.map(drop)?)).collect())
    }

    fn put_in_place(&self, items: &[Item<'_>], options: &PutOptions) -> Result<Vec<Result<()>>> {
        self.check_registered(items).and_then(|()| self.put(items, options))
    }

    fn get(&self, items: &[Item<'_>]) -> Result<Vec<Result<u64>>> {
        self.check_registered(items)?;
        let _moving = self.moving.read();
        // SAFETY: the caller vouches for its buffers.
        let results = unsafe { self.store.get_many(&entries(items)) }?;
        Ok(results.into_iter().map(|result| Ok(result?)).collect())
    }
}

fn entries<'a>(items: &'a [Item<'_>]) -> Vec<Entry<'a>> {
    items.iter().map(|(key, buffer)| Entry::new(key, slice::from_ref(buffer))).collect()
}

fn item<'a>(key: Text<'a>, buffer: *const c_void, size: usize) -> Result<Item<'a>> {
    if buffer.is_null() {
        return Err(Failure::invalid("the buffer is null"));
    }
    Ok((key.bytes("key")?, span(buffer, size)))
}

/// # Safety
/// Each list must be null, or have `count` items.
unsafe fn items<'a>(
    keys: *const Text<'a>,
    buffers: *const *mut c_void,
    sizes: *const usize,
    count: usize,
) -> Result<Vec<Item<'a>>> {
    // SAFETY: our caller vouches that each list is null or has `count` items.
    let (keys, buffers, sizes) = unsafe {
        let keys = list(keys, count, "list of keys")?;
        (keys, list(buffers, count, "list of buffers")?, list(sizes, count, "list of sizes")?)
    };
    (0..count).map(|at| item(keys[at], buffers[at], sizes[at])).collect()
}

/// A result for each of `count` keys. Only the first failure that has a cause is logged.
fn codes<T, Code: From<c_int> + Clone>(
    outcome: Result<Vec<Result<T>>>,
    count: usize,
    success: fn(T) -> Code,
) -> Vec<Code> {
    let mut is_logged = false;
    let mut code_of = |mut failure: Failure| {
        failure.cause.take_if(|_| is_logged);
        is_logged |= failure.cause.is_some();
        Code::from(failure.report())
    };
    match outcome {
        Ok(results) => {
            results.into_iter().map(|it| it.map_or_else(&mut code_of, success)).collect()
        }
        Err(failure) => vec![code_of(failure); count],
    }
}

/// Stores a value. If the key has one already, that stays, and this succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_put(
    store: mooncake_store_t,
    key: Text<'_>,
    value: *const c_void,
    size: usize,
    config: Option<&mooncake_replicate_config_t<'_>>,
) -> c_int {
    code(|| Member::of(store)?.put(&[item(key, value, size)?], &options_of(config)?)?.remove(0))
}

/// Stores a value as `mooncake_store_put` does, with no copy on the way.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_put_from(
    store: mooncake_store_t,
    key: Text<'_>,
    buffer: *mut c_void,
    size: usize,
    config: Option<&mooncake_replicate_config_t<'_>>,
) -> c_int {
    code(|| {
        let items = [item(key, buffer, size)?];
        Member::of(store)?.put_in_place(&items, &options_of(config)?)?.remove(0)
    })
}

/// Stores a value for each key, as `mooncake_store_put_from` does.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_batch_put_from(
    store: mooncake_store_t,
    keys: *mut Text<'_>,
    buffers: *const *mut c_void,
    sizes: *const usize,
    count: usize,
    config: Option<&mooncake_replicate_config_t<'_>>,
    results_out: *mut c_int,
) -> c_int {
    code(|| {
        // SAFETY: the caller vouches for its lists.
        let items = unsafe { items(keys, buffers, sizes, count) }?;
        // SAFETY: the caller vouches for its list of results.
        let results = unsafe { room(results_out, count, "list of results") }?;
        let outcome = Member::of(store)?.put_in_place(&items, &options_of(config)?);
        fill(results, codes(outcome, count, |()| 0));
        Ok(())
    })
}

/// Reads an object, and gives its length or a negative code: -704 if the key has none.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_get_into(
    store: mooncake_store_t,
    key: Text<'_>,
    buffer: *mut c_void,
    size: usize,
) -> i64 {
    number(|| Member::of(store)?.get(&[item(key, buffer, size)?])?.remove(0))
}

/// Reads the object of each key, as `mooncake_store_get_into` does.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_batch_get_into(
    store: mooncake_store_t,
    keys: *mut Text<'_>,
    buffers: *const *mut c_void,
    sizes: *const usize,
    count: usize,
    results_out: *mut i64,
) -> c_int {
    code(|| {
        // SAFETY: the caller vouches for its lists. The results may be written over the sizes, which
        // are copied by then.
        let (items, results) = unsafe {
            (items(keys, buffers, sizes, count)?, room(results_out, count, "list of results")?)
        };
        fill(results, codes(Member::of(store)?.get(&items), count, u64::cast_signed));
        Ok(())
    })
}
