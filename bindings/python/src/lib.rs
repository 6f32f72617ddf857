//! `kvferry._native`: the engine in terms of raw addresses, for the packages `kvferry` and
//! `mooncake`. It is private to them, and `_native.pyi` lists what it holds.

mod blocks;
mod call;
mod engine;
mod memory;
mod transfer;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use std::ffi::OsString;

    #[pymodule_export]
    use crate::{
        blocks::Blocks,
        engine::Engine,
        memory::{Buffer, peek, poke},
        transfer::{Doorbell, Transfer},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_program(py: Python<'_>, launcher: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| kvferry_cli::run(&launcher, arguments))
    }

    #[pyfunction]
    fn log_error(py: Python<'_>, message: &str) {
        py.detach(|| {
            // A bad level fails the engine's start, and that error has to be logged too.
            let _ = kvferry_cli::log_to_stderr();
            log::error!(target: "kvferry", "{message}");
        });
    }
}
