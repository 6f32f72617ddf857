//! `kvferry._native`: the engine and the store in terms of raw addresses. The module is private to
//! the packages `kvferry` and `mooncake`, and `_native.pyi` lists what it holds.

mod blocks;
mod call;
mod engine;
mod keys;
mod master;
mod memory;
mod prepared;
mod reading;
mod settings;
mod store;
mod transfer;
mod writing;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use std::ffi::OsString;

    #[pymodule_export]
    use crate::{
        blocks::Blocks,
        engine::{Engine, topology},
        master::Master,
        memory::{Buffer, bytes_address, peek, poke},
        prepared::{CacheLayout, Prepared},
        reading::Reading,
        settings::{Setting, Waiting, check_tenant, is_possible_segment_len},
        store::{Disk, PutOptions, Store, address_towards, ask_node},
        transfer::{Notifier, Transfer, Watch},
        writing::Writing,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_program(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| kvferry_cli::run(&launcher, arguments))
    }

    #[pyfunction]
    fn metrics_text(py: Python<'_>) -> String {
        py.detach(kvferry_cli::metrics_text)
    }

    #[pyfunction]
    fn parse_size(py: Python<'_>, text: &str) -> PyResult<u64> {
        let malformed = |error| crate::call::invalid(py, format!("{text:?} is no size: {error}"));
        text.parse().map(|kvferry::ByteSize(len)| len).map_err(malformed)
    }

    #[pyfunction]
    fn log_error(py: Python<'_>, message: &str) {
        write_log(py, log::Level::Error, message);
    }

    #[pyfunction]
    fn log_warning(py: Python<'_>, message: &str) {
        write_log(py, log::Level::Warn, message);
    }

    fn write_log(py: Python<'_>, level: log::Level, message: &str) {
        py.detach(|| {
            // A bad level fails the engine's start, and that error has to be logged too.
            let _ = kvferry_cli::log_to_stderr();
            log::log!(target: "kvferry", level, "{message}");
        });
    }
}
