//! A master in this process.

use crate::call::{call_store, invalid, seconds};
use kvferry_store::MasterConfig;
use pyo3::prelude::*;
use std::{
    net::ToSocketAddrs,
    sync::{Mutex, PoisonError},
};

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Master {
    master: Mutex<Option<kvferry_store::Master>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Master {
    #[new]
    fn new(
        py: Python<'_>,
        address: &str,
        token: Option<&str>,
        lease: Option<f64>,
    ) -> PyResult<Self> {
        let found = py.detach(|| {
            address.trim().to_socket_addrs().ok()?.min_by_key(std::net::SocketAddr::is_ipv6)
        });
        let found = found.ok_or_else(|| invalid(py, format!("{address:?} is no host:port")))?;
        let lease = seconds(py, lease)?;
        let master = call_store(py, || {
            kvferry_cli::log_to_stderr()?;
            let mut config = MasterConfig::new(found)?;
            config.token = token.map(str::parse).transpose()?.or(config.token);
            config.policy.lease = lease.unwrap_or(config.policy.lease);
            kvferry_store::Master::start(config)
        })?;
        Ok(Self { address: master.address().to_string(), master: Mutex::new(Some(master)) })
    }

    fn close(&self, py: Python<'_>) {
        let master = self.master.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| drop(master));
    }
}
