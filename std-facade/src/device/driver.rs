//! Choosing the vendor's library.

use crate::{Config, Protocol};
use kvferry_hal::DeviceMemory;
use log::Level;

pub(super) type Driver = &'static dyn DeviceMemory;

/// ACL if it is asked for or in use, and otherwise CUDA if this host has it.
pub(super) fn choose(config: &Config) -> Option<Driver> {
    let is_protocol = config.protocol == Protocol::ASCEND;
    let level = if is_protocol && !config.force_tcp { Level::Warn } else { Level::Info };
    let report = |cause| {
        log::log!(
            level,
            "ascend is not available, so only host memory moves, by TCP or the named NICs: {cause}"
        )
    };
    ascend(is_protocol || config.name.contains(":npu_"))
        .and_then(|it| it.map_err(report).ok())
        .or_else(|| cuda().map_err(|cause| log::debug!("GPU memory cannot move: {cause}")).ok())
}

/// Each vendor's library, and why it is of no use, if it is not.
pub(crate) fn survey() -> Vec<(&'static str, Option<String>)> {
    vec![("CUDA", cuda().err()), ("ACL", ascend(true).and_then(Result::err).map(String::from))]
}

#[cfg(feature = "ascend")]
fn ascend(is_asked: bool) -> Option<Result<Driver, &'static str>> {
    use kvferry_hal_ascend::Ascend;
    let load = || Ascend::load().map(|it| it as Driver).map_err(|fault| fault.cause);
    (is_asked || Ascend::is_in_use()).then(load)
}

#[cfg(not(feature = "ascend"))]
fn ascend(is_asked: bool) -> Option<Result<Driver, &'static str>> {
    is_asked.then_some(Err("this build lacks it"))
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Driver, String> {
    kvferry_hal_cuda::Cuda::load().map(|it| it as Driver).map_err(|fault| fault.to_string())
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<Driver, String> {
    Err("this build lacks it".into())
}
