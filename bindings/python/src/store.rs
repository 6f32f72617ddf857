//! The store's client. Its callers in Python answer for the addresses that they pass.

use crate::{
    blocks::{Word, Words, pair_up, spans},
    call::{call_store, is_interrupted, raise, seconds},
    engine::Engine,
    keys::{Key, Many, outcomes},
    reading::{self, Reading},
    writing::Writing,
};
use kvferry::{Config, Protocol, Span};
use kvferry_cli::store_settings;
use kvferry_store::{
    DiskConfig, Entry, Error, ErrorKind, Location, Object, SoftPin, StoreConfig, Tenant,
    internal::{self, Redirect, Reservation},
};
use pyo3::prelude::*;
use std::{path::PathBuf, sync::Arc, time::Duration};

pub(crate) type Outcomes = PyResult<Vec<Py<PyAny>>>;

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Store(kvferry_store::Store, Arc<kvferry::Engine>);

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct PutOptions(kvferry_store::PutOptions);

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Disk(DiskConfig);

#[pymethods]
impl Disk {
    /// What is `None` comes from the environment, or else has its default.
    #[new]
    fn new(
        py: Python<'_>,
        folder: Option<PathBuf>,
        len: Option<Word>,
        daily_write_len: Option<Word>,
    ) -> PyResult<Self> {
        let invalid = |error| Error::new(ErrorKind::InvalidInput, format!("{error:#}"));
        let mut disk = call_store(py, || store_settings::disk(folder).map_err(invalid))?;
        disk.len = len.map(|len| len.0).or(disk.len);
        disk.daily_write_len = daily_write_len.map(|len| len.0).or(disk.daily_write_len);
        Ok(Self(disk))
    }
}

#[pymethods]
impl PutOptions {
    #[new]
    #[pyo3(signature = (
        *, replica_count = Word(1), preferred_segments = Many(Vec::new()), prefers_same_host = false,
        is_soft_pinned = None, soft_pin_seconds = None, is_hard_pinned = false, replaces = false
    ))]
    #[allow(clippy::too_many_arguments, reason = "in Python they are keywords")]
    fn new(
        py: Python<'_>,
        replica_count: Word,
        preferred_segments: Many<String>,
        prefers_same_host: bool,
        is_soft_pinned: Option<bool>,
        soft_pin_seconds: Option<f64>,
        is_hard_pinned: bool,
        replaces: bool,
    ) -> PyResult<Self> {
        let mut options = kvferry_store::PutOptions::default();
        options.replica_count = replica_count.to_usize();
        options.preferred_segments = preferred_segments.0;
        options.prefers_same_host = prefers_same_host;
        options.soft_pin = match is_soft_pinned {
            None => SoftPin::Inherited,
            Some(false) => SoftPin::Off,
            Some(true) => SoftPin::On(seconds(py, soft_pin_seconds)?),
        };
        options.is_hard_pinned = is_hard_pinned;
        options.replaces = replaces;
        Ok(Self(options))
    }
}

#[pymethods]
impl Store {
    /// Without `waits`, a master that is not there yet is an error at once.
    #[new]
    #[allow(clippy::too_many_arguments, reason = "they are the fields of `StoreConfig`")]
    fn new(
        py: Python<'_>,
        engine: &Engine,
        master: &str,
        segment_len: Word,
        name: Option<String>,
        disk: Option<&Disk>,
        tenant: &str,
        waits: bool,
    ) -> PyResult<Self> {
        let mut config = StoreConfig::new(master);
        config.segment_len = segment_len.0;
        config.segment_name = name;
        config.disk = disk.map(|disk| disk.0.clone());
        config.tenant = call_store(py, || Tenant::new(tenant))?;
        if !waits {
            config.start_timeout = Duration::ZERO;
        }
        let store = call_store(py, || kvferry_store::Store::connect(engine.0.clone(), config))?;
        Ok(Self(store, engine.0.clone()))
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    fn ping(&self, py: Python<'_>) -> PyResult<()> {
        call_store(py, || self.0.ping())
    }

    fn exists(&self, py: Python<'_>, keys: Many<Key>) -> PyResult<Vec<bool>> {
        call_store(py, || self.0.exists(&keys.0))
    }

    /// Also returns whether any key failed, so that Python need not look at each answer.
    fn look_up(
        &self,
        py: Python<'_>,
        keys: Many<Key>,
        leases: bool,
    ) -> PyResult<(Vec<Py<PyAny>>, bool)> {
        let answers =
            call_store(
                py,
                || if leases { self.0.look_up(&keys.0) } else { self.0.probe(&keys.0) },
            )?;
        let has_failures = answers.iter().any(Result::is_err);
        Ok((outcomes(py, answers.into_iter().map(|answer| answer.map(u8::from)))?, has_failures))
    }

    /// Each object's length, and the engine and the address of each replica. One on disk has none.
    fn describe(&self, py: Python<'_>, keys: Many<Key>) -> Outcomes {
        let plain = |object: Object| -> (_, Vec<_>) {
            let place = |it: Location| (it.engine, (!it.is_on_disk).then_some(it.address.0));
            (object.len, object.replicas.into_iter().map(place).collect())
        };
        let objects = call_store(py, || self.0.describe(&keys.0))?;
        outcomes(py, objects.into_iter().map(|object| object.map(plain)))
    }

    /// Gives whether each entry was stored, and not found to have a value.
    #[allow(clippy::too_many_arguments, reason = "one call serves every kind of put")]
    fn put(
        &self,
        py: Python<'_>,
        keys: Many<Key>,
        starts: Many<Words>,
        lens: Many<Words>,
        options: &PutOptions,
        groups: Option<Many<Key>>,
        is_raw: bool,
    ) -> Outcomes {
        let parts = parts_of(py, &keys, starts, lens)?;
        check_raw(py, &self.1, is_raw, parts.iter().flatten())?;
        let groups = groups_of(py, &keys, groups.as_ref())?;
        let mut entries = Vec::with_capacity(parts.len());
        for ((key, parts), group) in keys.0.iter().zip(&parts).zip(groups) {
            let mut entry = Entry::new(key.as_ref(), parts);
            entry.group = group;
            entries.push(entry);
        }
        // SAFETY: `kvferry.Store` keeps the memory's owner during the call, and in Mooncake's API
        // that is the application's duty.
        let results = call_store(py, || unsafe { self.0.put_many(&entries, &options.0) })?;
        outcomes(py, results)
    }

    fn reserve(
        &self,
        py: Python<'_>,
        keys: Many<Key>,
        lens: Words,
        options: &PutOptions,
        groups: Option<Many<Key>>,
    ) -> PyResult<Writing> {
        pair_up(py, (keys.0.len(), "keys"), (lens.0.len(), "sizes"))?;
        let groups = groups_of(py, &keys, groups.as_ref())?;
        let all = keys.0.iter().zip(lens.0).zip(groups);
        let objects: Vec<_> = all
            .map(|((key, len), group)| Reservation { key: key.as_ref(), len: len.0, group })
            .collect();
        let writing = call_store(py, || self.0.reserve(&objects, &options.0))?;
        Ok(Writing { writing, engine: self.1.clone() })
    }

    fn get(&self, py: Python<'_>, keys: Many<Key>, len_max: Word) -> Outcomes {
        reading::into_bytes(py, self.open(py, keys)?, len_max.0)
    }

    /// Gives each object's length.
    fn get_into(
        &self,
        py: Python<'_>,
        keys: Many<Key>,
        starts: Many<Words>,
        lens: Many<Words>,
        is_raw: bool,
    ) -> Outcomes {
        let parts = parts_of(py, &keys, starts, lens)?;
        check_raw(py, &self.1, is_raw, parts.iter().flatten())?;
        let pairs: Vec<_> =
            keys.0.iter().zip(&parts).map(|(key, it)| Entry::new(key.as_ref(), it)).collect();
        // SAFETY: `kvferry.Store` keeps the memory's owner during the call, and in Mooncake's API
        // that is the application's duty.
        outcomes(py, call_store(py, || unsafe { self.0.get_many(&pairs) })?)
    }

    fn open(&self, py: Python<'_>, keys: Many<Key>) -> PyResult<Reading> {
        let reading = call_store(py, || self.0.open(&keys.0))?;
        Ok(Reading { reading, key_count: keys.0.len(), engine: self.1.clone() })
    }

    fn remove(&self, py: Python<'_>, keys: Many<Key>, force: bool) -> Outcomes {
        let results = call_store(py, || self.0.remove(&keys.0, force))?;
        outcomes(py, results.into_iter().map(|result| result.map(|()| 0)))
    }

    fn remove_replicas(&self, py: Python<'_>, keys: Many<Key>, segment: &str) -> Outcomes {
        let results = call_store(py, || self.0.remove_replicas(&keys.0, segment))?;
        outcomes(py, results.into_iter().map(|result| result.map(|()| 0)))
    }

    fn remove_matching(&self, py: Python<'_>, pattern: Option<&str>, force: bool) -> PyResult<u64> {
        call_store(py, || self.0.remove_matching(pattern, force))
    }

    /// Lends a registered region, or with no `start` new memory, and returns a number for
    /// `unmount`.
    fn mount(&self, py: Python<'_>, start: Option<Word>, len: Word) -> PyResult<u32> {
        call_store(py, || {
            let Some(start) = start else { return self.0.mount(internal::lend(&self.1, len.0)?) };
            // SAFETY: our caller keeps the region registered, and so valid, until it has unmounted
            // it or closed the store.
            let memory = unsafe { internal::lend_region(&self.1, Span::new(start.0, len.0)) }?;
            self.0.mount(memory)
        })
    }

    fn unmount(&self, py: Python<'_>, number: u32, moves_all: bool) -> PyResult<()> {
        call_store(py, || self.0.unmount(number, moves_all))
    }

    fn drain(&self, py: Python<'_>) -> PyResult<u64> {
        call_store(py, || self.0.drain())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }
}

/// Addresses that the application gives raw are meant to be used in place, which over RDMA needs
/// them to be registered. Python's own buffers cannot be, and are copied.
pub(crate) fn check_raw<'a>(
    py: Python<'_>,
    engine: &kvferry::Engine,
    is_raw: bool,
    spans: impl Iterator<Item = &'a Span> + Clone,
) -> PyResult<()> {
    if is_raw && engine.config().protocol == Protocol::RDMA {
        raise(py, engine.check_local(spans.copied()))?;
    }
    Ok(())
}

fn parts_of(
    py: Python<'_>,
    Many(keys): &Many<Key>,
    Many(starts): Many<Words>,
    Many(lens): Many<Words>,
) -> PyResult<Vec<Vec<Span>>> {
    pair_up(py, (keys.len(), "keys"), (starts.len(), "buffers"))?;
    pair_up(py, (keys.len(), "keys"), (lens.len(), "sizes"))?;
    starts.into_iter().zip(lens).map(|(starts, lens)| spans(py, starts, lens)).collect()
}

/// The group of each key. Without `groups`, each is empty, which means no group.
fn groups_of<'a>(
    py: Python<'_>,
    Many(keys): &Many<Key>,
    groups: Option<&'a Many<Key>>,
) -> PyResult<Vec<&'a [u8]>> {
    let Some(Many(groups)) = groups else { return Ok(vec![b"".as_slice(); keys.len()]) };
    pair_up(py, (keys.len(), "keys"), (groups.len(), "groups"))?;
    Ok(groups.iter().map(Key::as_ref).collect())
}

#[pyfunction]
pub(crate) fn address_towards(py: Python<'_>, master: &str) -> PyResult<String> {
    call_store(py, || internal::address_towards(master)).map(|ip| ip.to_string())
}

/// The master, the metadata server, the protocol and the tenant that a node has.
#[pyfunction]
pub(crate) fn ask_node(py: Python<'_>, node: &str) -> PyResult<(String, String, String, String)> {
    let redirect = call_store(py, || {
        let mut config = Config::new("")?;
        config.interrupt = Some(is_interrupted);
        Redirect::ask(node, &config)
    })?;
    Ok((redirect.master, redirect.metadata, redirect.protocol, redirect.tenant))
}
