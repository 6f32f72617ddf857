//! What the clients do.

use crate::{
    tasks::sleep,
    world::{ms, now, random, world},
};
use kvferry::{LocalAddr, Span};
use kvferry_store::{Entry, ErrorKind, Fragment, PutOptions, SoftPin, Store};

const KEY_COUNT: u8 = 24;

pub(crate) fn all_keys() -> Vec<String> {
    (0..KEY_COUNT).map(|number| format!("k{number}")).collect()
}

/// One call, on a few keys.
pub(crate) fn call(store: &Store, removes: bool) {
    let mut keys = all_keys();
    random(|it| it.shuffle(&mut keys));
    keys.truncate(random(|it| it.usize(1..4)));
    if random(|it| it.u8(..20) == 0) {
        read(store, &world(|it| it.durability.keys.clone()));
        return;
    }
    match random(|it| it.u8(..if removes { 100 } else { 75 })) {
        0..42 => _ = read(store, &keys),
        42..45 => _ = store.exists(&keys),
        45..75 => _ = put(store, &keys, &random_options(false), 1000),
        75..87 => _ = put(store, &keys, &random_options(true), 1000),
        87..99 => remove(store, &keys),
        _ => _ = clear(store, Some("k")),
    }
}

fn random_options(replaces: bool) -> PutOptions {
    random(|rng| {
        let mut options = PutOptions::default();
        options.replaces = replaces;
        options.replica_count = rng.usize(1..3);
        options.is_hard_pinned = rng.u8(..40) == 0;
        options.soft_pin =
            if rng.u8(..8) == 0 { SoftPin::On(Some(ms(5000))) } else { SoftPin::Off };
        options
    })
}

/// Puts new values, and returns how many puts succeeded.
pub(crate) fn put(store: &Store, keys: &[String], options: &PutOptions, len_max: usize) -> usize {
    let new_value = |key: &String| {
        world(|it| {
            let len = it.rng.usize(16..len_max);
            it.new_value(key, len)
        })
    };
    put_values(store, keys, &keys.iter().map(new_value).collect::<Vec<_>>(), options)
}

pub(crate) fn put_values(
    store: &Store,
    keys: &[String],
    values: &[Vec<u8>],
    options: &PutOptions,
) -> usize {
    /// Also dropped if the writer is killed.
    struct Call<'a>(&'a [String], &'a [Vec<u8>]);
    impl Drop for Call<'_> {
        fn drop(&mut self) {
            for (key, value) in self.0.iter().zip(self.1) {
                world(|it| it.record_end_of_put(key, value));
            }
        }
    }

    let (began_at, _call) = (now(), Call(keys, values));
    let span = |value: &Vec<u8>| [Span::new(LocalAddr::of(value.as_ptr()).0, value.len() as u64)];
    let (spans, is_grouped) =
        (values.iter().map(span).collect::<Vec<_>>(), random(|it| it.u8(..8) == 0));
    let mut entries: Vec<_> =
        keys.iter().zip(&spans).map(|(key, parts)| Entry::new(key.as_bytes(), parts)).collect();
    entries.iter_mut().filter(|_| is_grouped).for_each(|entry| entry.group = b"group");
    // SAFETY: `values` outlives the call.
    let results = unsafe { store.put_many(&entries, options) }.unwrap_or_default();
    let stored = keys.iter().zip(values).zip(results).filter(|it| it.1.is_ok());
    let check = |((key, value), _): ((&String, &Vec<u8>), _)| {
        world(|it| {
            if options.replaces {
                it.record_removal(|it| it == key, began_at);
            }
            it.record_put(key, value);
            it.count(if options.replaces { "upsert" } else { "put" }, 1);
        });
    };
    stored.map(check).count()
}

/// Reads the keys, checks their values, and returns how many it got.
pub(crate) fn read(store: &Store, keys: &[String]) -> usize {
    let began_at = now();
    let Ok(reading) = store.open(keys) else { return 0 };
    // Some readers are slow, even past their leases.
    if world(|it| !it.network.delay_max.is_zero() && it.rng.u8(..50) == 0) {
        sleep(ms(random(|it| it.u64(..3000))));
    }
    let space = |at| Some((at, vec![0u8; reading.len_of(at).ok()?.try_into().ok()?]));
    let mut found: Vec<_> = (0..keys.len()).filter_map(space).collect();
    let whole = |(at, bytes): &mut (usize, Vec<u8>)| {
        Fragment::new(*at, 0, Span::new(LocalAddr::of(bytes.as_mut_ptr()).0, bytes.len() as u64))
    };
    let fragments: Vec<_> = found.iter_mut().map(whole).collect();
    // SAFETY: `found` outlives the call, and is not used during it.
    let results = unsafe { reading.read(&fragments) }.unwrap_or_default();
    for ((at, bytes), result) in found.iter().zip(&results) {
        world(|it| match result {
            Ok(()) => it.record_read(&keys[*at], bytes, began_at),
            Err(_) => it.count("read, failed", 1),
        });
    }
    results.iter().flatten().count()
}

pub(crate) fn remove(store: &Store, keys: &[String]) {
    let (began_at, force) = (now(), random(|it| it.bool()));
    for (key, result) in keys.iter().zip(store.remove(keys, force).unwrap_or_default()) {
        // To be told that there is no value promises as much.
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Missing) {
            world(|it| it.record_removal(|it| it == key, began_at));
            world(|it| it.count("removed", result.is_ok().into()));
        }
    }
}

/// Removes the keys that have `text` in them, or all.
pub(crate) fn clear(store: &Store, text: Option<&str>) -> bool {
    let (began_at, matches) = (now(), |key: &str| key.contains(text.unwrap_or_default()));
    store
        .remove_matching(text, true)
        .map(|_| world(|it| it.record_removal(matches, began_at)))
        .is_ok()
}
