//! Starting and ending an engine.

mod batch;
mod diagnostics;
mod memory;
mod notify;
mod segments;
mod shutdown;

use crate::{
    boundary::{FAILURE, Failure, Result, call, code},
    handles::Handles,
    pointers::{Text, write_text},
};
use kvferry::{Config, Engine, ErrorKind, Protocol, internal::topology};
use kvferry_cli::export_metrics;
use kvferry_core::address::pointer;
use kvferry_os::process::PerProcess;
use std::{
    ffi::{c_char, c_int, c_void},
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// An engine. Any number of threads can share one.
pub type transfer_engine_t = *mut c_void;
/// A transport, or null if it could not be installed. The value has no other use.
pub type transport_t = *mut c_void;

static ENGINES: PerProcess<Handles<Instance>> = PerProcess::new(|| Handles::new("engine"));

struct Instance {
    running: Mutex<Running>,
    segments: segments::Segments,
    batches: Handles<batch::Batch>,
}

struct Running {
    engine: Arc<Engine>,
    /// Whether the engine has had memory or a transfer, after which it cannot be started afresh.
    is_used: bool,
}

impl Instance {
    fn of(handle: transfer_engine_t) -> Result<Arc<Self>> {
        ENGINES.get(handle.addr() as u64)
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn engine(&self) -> Arc<Engine> {
        self.running().engine.clone()
    }

    /// The engine, which from now on `install` may not restart.
    fn engine_for_good(&self) -> Arc<Engine> {
        let mut running = self.running();
        running.is_used = true;
        running.engine.clone()
    }

    /// An engine's transports are fixed when it starts, so it starts afresh on the same port.
    fn install(&self, protocol: Protocol, matrix: &str) -> Result<()> {
        let mut running = self.running();
        let before = running.engine.config().clone();
        match (before.protocol, protocol) {
            (had, asked) if had == asked && matrix.is_empty() => return Ok(()),
            (Protocol::ASCEND, Protocol::RDMA) => {
                return Err(Failure::invalid("install rdma before ascend"));
            }
            (_, Protocol::RDMA | Protocol::ASCEND) => {}
            (_, Protocol::TCP) => return Ok(()),
            _ => {
                log::warn!("{protocol} is not available, so transfers use {}", before.protocol);
                return Ok(());
            }
        }
        if running.is_used {
            let cause = format!("install {protocol} before any memory is registered or moved");
            return Err(Failure::invalid(cause));
        }
        let mut config = before.clone();
        config.protocol = protocol;
        if !matrix.is_empty() {
            config = config.with_matrix(matrix);
        } else if protocol == Protocol::ASCEND {
            // NICs that were installed stay in use as they were.
            config.devices = running.engine.nic_loads().into_iter().map(|it| it.0 + ",").collect();
        }
        let port = running.engine.port();
        let mut restart = |mut config: Config| {
            config.preferred_port = Some(port);
            running.engine.close()?;
            Engine::start(config).and_then(export_metrics).map(|engine| running.engine = engine)
        };
        Ok(restart(config).or_else(|error| restart(before).and(Err(error)))?)
    }
}

impl From<kvferry::Error> for Failure {
    fn from(error: kvferry::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::NotRegistered => -3,
            ErrorKind::Overlap => -7,
            ErrorKind::UnknownHost => -101,
            ErrorKind::Unreachable | ErrorKind::TimedOut => -102,
            ErrorKind::Denied => -104,
            ErrorKind::Unlisted | ErrorKind::Service => -200,
            _ => FAILURE,
        };
        Self::new(code, error)
    }
}

/// Starts an engine, or gives null. It takes a free port, whatever `local_server_name` says, and
/// ignores `ip_or_host_name` and `rpc_port`. It always has TCP, and with `auto_discover` also RDMA
/// if the machine has a NIC for that.
#[unsafe(no_mangle)]
pub extern "C" fn createTransferEngine(
    metadata_conn_string: Text<'_>,
    local_server_name: Text<'_>,
    ip_or_host_name: Text<'_>,
    rpc_port: u64,
    auto_discover: c_int,
) -> transfer_engine_t {
    let _ = (ip_or_host_name, rpc_port);
    let create = || {
        let mut config = Config::new(local_server_name.get("name")?)?;
        config.metadata = metadata_conn_string.get("metadata server")?.into();
        config.ignore_named_port = true;
        config.awaits_default_stream = true;
        if auto_discover != 0 && topology(&config)? != "{}" {
            config.protocol = Protocol::RDMA;
        }
        Ok(ENGINES.insert(Instance {
            running: Running { engine: export_metrics(Engine::start(config)?)?, is_used: false }
                .into(),
            segments: Default::default(),
            batches: Handles::new("batch of this engine"),
        }))
    };
    call(create).map_or(ptr::null_mut(), pointer)
}

/// Cancels the engine's transfers and cuts off its peers. Its memory may then be freed, unless this
/// logs that a frozen peer of this host is in the middle of a copy; `unregisterLocalMemory` returns
/// that as a code.
#[unsafe(no_mangle)]
pub extern "C" fn destroyTransferEngine(engine: transfer_engine_t) {
    code(|| {
        let instance = Instance::of(engine)?;
        let closed = instance.engine_for_good().close();
        instance.batches.all().iter().for_each(|batch| batch.cancel());
        // The handle goes last, since a thread that is refused may take its transfers to be over.
        ENGINES.remove(engine.addr() as u64).and(Ok(closed?))
    });
}

/// Adds "rdma" or "ascend", which must come before any memory is registered or moved. `args` is
/// null, or `args[0]` is null or a priority matrix in JSON.
#[unsafe(no_mangle)]
pub extern "C" fn installTransport(
    engine: transfer_engine_t,
    proto: Text<'_>,
    args: *mut *mut c_void,
) -> transport_t {
    let install = || {
        // SAFETY: the caller passes null, or a list whose first item is null or a string.
        let matrix = unsafe { args.cast::<Text<'_>>().as_ref() };
        let matrix = matrix.map_or(Ok(""), |matrix| matrix.or_empty("matrix"))?;
        Instance::of(engine)?.install(proto.get("protocol")?.parse()?, matrix.trim())
    };
    call(install).map_or(ptr::null_mut(), |()| engine)
}

/// Does nothing, as in Mooncake.
#[unsafe(no_mangle)]
pub extern "C" fn uninstallTransport(engine: transfer_engine_t, proto: Text<'_>) -> c_int {
    code(|| Instance::of(engine).and(proto.get("protocol")).map(drop))
}

/// Checks the settings for NICs. An engine finds its NICs when it gets RDMA.
#[unsafe(no_mangle)]
pub extern "C" fn discoverTopology(engine: transfer_engine_t) -> c_int {
    code(|| Ok(topology(Instance::of(engine)?.engine().config()).map(drop)?))
}

/// Writes the engine's `host:port`, cut to fit, and without brackets around an IPv6 address.
#[unsafe(no_mangle)]
pub extern "C" fn getLocalIpAndPort(
    engine: transfer_engine_t,
    buf_out: *mut c_char,
    buf_len: usize,
) -> c_int {
    code(|| {
        let engine = Instance::of(engine)?.engine();
        let address = format!("{}:{}", engine.host(), engine.port());
        // SAFETY: the caller vouches for its buffer.
        unsafe { write_text(&address, buf_out, buf_len) }
    })
}
