//! The engine. Its callers in Python answer for the addresses that they pass.

use crate::{
    blocks::{Blocks, Word, Words, spans},
    call::{call, call_attached, is_interrupted, raise, seconds},
    memory::Buffer,
    prepared::{CacheLayout, Prepared, TensorFields, direction, tensor},
    transfer::{Notifier, Transfer, Watch},
};
use kvferry::{Config, Direction, LocalAddr, Path, PreparedTransfer, Traffic};
use pyo3::prelude::*;
use std::sync::Arc;

/// The fields of `kvferry.Traffic`.
type TrafficRow =
    (String, Option<&'static str>, &'static str, u64, u64, u64, u64, f64, Vec<(f64, u64)>);

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Engine(pub(crate) Arc<kvferry::Engine>);

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        name, metadata, protocol, *,
        devices = "", token = None, timeout = None, ignore_named_port = false, preferred_port = None,
        awaits_default_stream = false, is_for_store = false
    ))]
    #[allow(clippy::too_many_arguments, reason = "in Python they are keywords")]
    fn new(
        py: Python<'_>,
        name: &str,
        metadata: &str,
        protocol: &str,
        devices: &str,
        token: Option<&str>,
        timeout: Option<f64>,
        ignore_named_port: bool,
        preferred_port: Option<u16>,
        awaits_default_stream: bool,
        is_for_store: bool,
    ) -> PyResult<Self> {
        let timeout = seconds(py, timeout)?;
        call(py, || {
            kvferry_cli::log_to_stderr()?;
            let mut config = Config::new(name)?;
            config.metadata = metadata.into();
            config.protocol = protocol.parse()?;
            config.devices = devices.into();
            config.timeout = timeout.unwrap_or(config.timeout);
            config.ignore_named_port = ignore_named_port;
            config.preferred_port = preferred_port;
            config.awaits_default_stream = awaits_default_stream;
            if is_for_store {
                config.prefer_store_nics();
            }
            config.token = token.map(str::parse).transpose()?.or(config.token);
            config.interrupt = Some(is_interrupted);
            kvferry::Engine::start(config).and_then(kvferry_cli::export_metrics).map(Self)
        })
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn port(&self) -> u16 {
        self.0.port()
    }

    /// The NICs in a list of `devices` that the engine does not use.
    fn missing_nics(&self, devices: &str) -> Vec<String> {
        let (mut names, used) = (kvferry::internal::nic_names(devices), self.0.nic_loads());
        names.retain(|name| used.iter().all(|nic| nic.0 != *name));
        names
    }

    fn stats(&self) -> (u64, u64, u64, u64) {
        let s = self.0.stats();
        (s.bytes_read, s.bytes_written, s.bytes_read_by_peers, s.bytes_written_by_peers)
    }

    fn traffic(&self) -> Vec<TrafficRow> {
        let row = |it: Traffic| {
            let latencies = it.latency_counts().map(|it| (it.0.as_secs_f64(), it.1)).collect();
            let way = if it.direction == Direction::Read { "read" } else { "write" };
            let (path, seconds) = (it.path.map(Path::name), it.time.as_secs_f64());
            let Traffic { peer, transfer_count, error_count, retry_count, byte_count, .. } = it;
            (
                peer,
                path,
                way,
                transfer_count,
                error_count,
                retry_count,
                byte_count,
                seconds,
                latencies,
            )
        };
        self.0.traffic().into_iter().map(row).collect()
    }

    fn is_on_device(&self, address: Word) -> bool {
        self.0.is_on_device(LocalAddr(address.0))
    }

    #[pyo3(signature = (starts, lens, location = "*"))]
    fn register(&self, py: Python<'_>, starts: Words, lens: Words, location: &str) -> PyResult<()> {
        let spans = spans(py, starts, lens)?;
        // SAFETY: `kvferry.Engine` keeps the memory's owner until it is unregistered, and in
        // Mooncake's API that is the application's duty.
        call(py, || unsafe { self.0.register_at(&spans, location) })
    }

    fn unregister(&self, py: Python<'_>, starts: Words) -> PyResult<()> {
        let starts: Vec<_> = starts.0.iter().map(|start| LocalAddr(start.0)).collect();
        call(py, || self.0.unregister(&starts))
    }

    fn allocate(&self, py: Python<'_>, len: Word) -> PyResult<Buffer> {
        call(py, || self.0.allocate(len.to_usize()).map(Buffer))
    }

    fn register_cache(&self, py: Python<'_>, tensors: Vec<TensorFields>) -> PyResult<CacheLayout> {
        let tensors: Vec<_> = tensors.into_iter().map(tensor).collect();
        // SAFETY: `kvferry.Engine` keeps the tensors until they are unregistered.
        call(py, || unsafe { self.0.register_cache(&tensors) }).map(CacheLayout)
    }

    fn unregister_cache(&self, py: Python<'_>, layout: &CacheLayout) -> PyResult<()> {
        call(py, || self.0.unregister_cache(&layout.0))
    }

    #[pyo3(signature = (prepared, timeout = None, notify = None))]
    fn run(
        &self,
        py: Python<'_>,
        prepared: &Prepared,
        timeout: Option<f64>,
        notify: Option<(String, String)>,
    ) -> PyResult<Option<&'static str>> {
        let prepared = prepared.with(py, timeout, notify)?;
        // SAFETY: `kvferry.Engine` keeps the memory's owner during this call.
        let path = call_attached(py, |detach| unsafe { self.0.run_attached(prepared, detach) })?;
        Ok(path.map(Path::name))
    }

    /// Prepares and runs a transfer in one call from Python, which makes a small one faster. With
    /// no bytes to move it connects, as Mooncake does.
    fn transfer_lists(
        &self,
        py: Python<'_>,
        peer: &str,
        is_write: bool,
        local: Words,
        remote: Words,
        lens: Words,
    ) -> PyResult<()> {
        let Blocks(blocks) = Blocks::new(py, local, remote, lens)?;
        let prepared = raise(py, PreparedTransfer::new(peer, direction(is_write), blocks))?;
        // SAFETY: the application answers for the memory.
        match call_attached(py, |detach| unsafe { self.0.run_attached(prepared, detach) })? {
            Some(_) => Ok(()),
            None => self.connect(py, peer),
        }
    }

    /// `owner` is kept for as long as the transfer may touch its memory.
    #[pyo3(signature = (prepared, owner, timeout = None, notify = None))]
    fn spawn(
        &self,
        py: Python<'_>,
        prepared: &Prepared,
        owner: Py<PyAny>,
        timeout: Option<f64>,
        notify: Option<(String, String)>,
    ) -> PyResult<Transfer> {
        let prepared = prepared.with(py, timeout, notify)?;
        // SAFETY: the memory is `owner`'s, or in Mooncake's API the application answers for it.
        Ok(Transfer::new(call(py, || unsafe { self.0.spawn(&prepared) })?, owner))
    }

    fn connect(&self, py: Python<'_>, peer: &str) -> PyResult<()> {
        call(py, || self.0.connect(peer))
    }

    fn probe(&self, py: Python<'_>, peer: &str) -> PyResult<()> {
        call(py, || self.0.probe(peer))
    }

    fn notify(&self, py: Python<'_>, peer: &str, name: &str, message: &str) -> PyResult<()> {
        call(py, || self.0.notify(peer, name, message))
    }

    /// Posts `id` to `notifier` once there are notifications, unless the result is dropped first.
    fn notify_when_notified(&self, notifier: &Notifier, id: u64) -> Watch {
        Watch::start(self.0.notified(), notifier, id)
    }

    #[pyo3(signature = (timeout = None))]
    fn notifications(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<(String, String)>> {
        let timeout = seconds(py, timeout)?;
        let notifications = call(py, || match timeout {
            Some(timeout) => self.0.wait_for_notifications(timeout),
            None => self.0.notifications(),
        })?;
        Ok(notifications.into_iter().map(|each| (each.name, each.message)).collect())
    }

    fn first_region(&self, py: Python<'_>, peer: &str) -> PyResult<Option<u64>> {
        Ok(call(py, || self.0.first_region(peer))?.map(|start| start.0))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.close())
    }
}

/// The priority matrix, as JSON.
#[pyfunction]
pub(crate) fn topology(py: Python<'_>, devices: &str) -> PyResult<String> {
    call(py, || {
        let mut config = Config::new("")?;
        config.devices = devices.into();
        kvferry::internal::topology(&config)
    })
}
