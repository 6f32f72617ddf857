//! Joining a pool, and leaving it.

mod lookups;
mod moves;
mod options;

use crate::{
    boundary::{FAILURE, Failure, Result, call, code},
    handles::Handles,
    pointers::{Text, span, write_text},
};
use kvferry::{Config, Engine, ErrorKind as Cause, LocalAddr};
use kvferry_cli::{Waiting, export_metrics, store_settings::setup_timeout};
use kvferry_core::{
    address::pointer,
    host::{HostName, Port},
};
use kvferry_os::process::PerProcess;
use kvferry_store::{ErrorKind, Store, StoreConfig};
use socket2::{Domain, Socket, Type};
use std::{
    ffi::{c_char, c_int, c_void},
    io,
    net::SocketAddr,
    ptr,
    sync::{Arc, Mutex, PoisonError, RwLock},
    thread,
    time::Duration,
};

const INVALID: c_int = -600;

/// A client of a pool. Any number of threads can share one.
pub type mooncake_store_t = *mut c_void;

static STORES: PerProcess<Handles<Mutex<Option<Arc<Member>>>>> =
    PerProcess::new(|| Handles::new("store"));

struct Member {
    store: Store,
    engine: Arc<Engine>,
    /// This lock is held for reading while a call may touch its caller's buffers.
    moving: RwLock<()>,
    /// A socket that has the port in the store's name, so that no other store of this host has it.
    _reservation: Option<Socket>,
}

impl Member {
    fn find(handle: mooncake_store_t) -> Result<Option<Arc<Self>>> {
        let place = STORES.get(handle.addr() as u64)?;
        Ok(place.lock().unwrap_or_else(PoisonError::into_inner).clone())
    }

    fn of(handle: mooncake_store_t) -> Result<Arc<Self>> {
        Self::find(handle)?.ok_or_else(|| Failure::new(INVALID, "the store is not set up"))
    }

    fn join(mut config: Config, mut pool: StoreConfig) -> Result<Self> {
        let mut reservation = None;
        if let Ok(name @ HostName { port: Port::Absent, .. }) = HostName::parse(&config.name) {
            let failed = |error| Failure::invalid(format!("no port is free for a name: {error}"));
            let (socket, port) = reserve_port().map_err(failed)?;
            config.name = name.with_port(port).to_string();
            reservation = Some(socket);
        }
        pool.segment_name = Some(config.name.clone());
        pool.start_timeout = Duration::ZERO;
        let mut waiting = Waiting::new(Some(setup_timeout().map_err(Failure::invalid)?));
        let sleep = |time| {
            thread::sleep(time);
            true
        };
        let engine = waiting.repeat(|| Ok(export_metrics(Engine::start(config.clone())?)?), sleep);
        let engine = engine.map_err(Failure::invalid)?;
        let store = waiting.repeat(|| Store::connect(engine.clone(), pool.clone()), sleep);
        let store = store.map_err(Failure::invalid)?;
        Ok(Self { store, engine, moving: RwLock::default(), _reservation: reservation })
    }

    /// Ends the calls of other threads, and waits until they have let go of their buffers.
    fn leave(&self) -> Result<()> {
        self.store.close();
        let closed = self.engine.close();
        drop(self.moving.write());
        Ok(closed?)
    }
}

fn reserve_port() -> io::Result<(Socket, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from(([0; 4], 0)).into())?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((socket, port))
}

impl From<kvferry_store::Error> for Failure {
    fn from(error: kvferry_store::Error) -> Self {
        let usual = |code| Self { code, cause: None };
        let code = match error.kind() {
            ErrorKind::Unfinished => return usual(-703),
            ErrorKind::Missing => return usual(-704),
            ErrorKind::Leased => return usual(-706),
            ErrorKind::NoSpace => -200,
            ErrorKind::InvalidInput => INVALID,
            ErrorKind::LeaseExpired => -707,
            ErrorKind::Transfer => -800,
            ErrorKind::Master(cause) | ErrorKind::Engine(cause) => match cause {
                Cause::InvalidInput | Cause::Closed => INVALID,
                Cause::TimedOut => -901,
                Cause::Unreachable | Cause::UnknownHost | Cause::Denied | Cause::Protocol => -900,
                _ => FAILURE,
            },
            _ => FAILURE,
        };
        Self::new(code, error)
    }
}

/// A store that is yet to be set up.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_create() -> mooncake_store_t {
    call(|| Ok(STORES.insert(Mutex::default()))).map_or(ptr::null_mut(), pointer)
}

/// Leaves the pool. The objects in its segment vanish.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_destroy(store: mooncake_store_t) {
    code(|| {
        let place = STORES.get(store.addr() as u64)?;
        let mut place = place.lock().unwrap_or_else(PoisonError::into_inner);
        let left = place.take().map_or(Ok(()), |member| member.leave());
        STORES.remove(store.addr() as u64).and(left)
    });
}

/// Joins a pool in place of any earlier one, and lends it `global_segment_size` bytes. Gives 0 or
/// -1. `protocol` and `device_name` may be null, and `local_buffer_size` is not needed.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_setup(
    store: mooncake_store_t,
    local_hostname: Text<'_>,
    metadata_server: Text<'_>,
    global_segment_size: u64,
    local_buffer_size: u64,
    protocol: Text<'_>,
    device_name: Text<'_>,
    master_server_addr: Text<'_>,
) -> c_int {
    let _ = local_buffer_size;
    let setup = || {
        let place = STORES.get(store.addr() as u64)?;
        let mut config = Config::new(local_hostname.get("host's name")?.trim())?;
        config.metadata = metadata_server.get("metadata server")?.into();
        config.protocol = protocol.or_empty("protocol")?.parse()?;
        config.devices = device_name.or_empty("list of devices")?.into();
        config.ignore_named_port = true;
        config.awaits_default_stream = true;
        config.prefer_store_nics();
        let mut pool = StoreConfig::new(master_server_addr.get("master's address")?.trim());
        pool.segment_len = global_segment_size;
        let mut place = place.lock().unwrap_or_else(PoisonError::into_inner);
        place.take().map_or(Ok(()), |earlier| earlier.leave())?;
        *place = Some(Member::join(config, pool)?.into());
        Ok(())
    };
    call(setup).map_or(FAILURE, |()| 0)
}

/// 0 if the master answers, 1 before the setup, 2 if the master fails, and -1 for a bad handle.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_health_check(store: mooncake_store_t) -> c_int {
    let ping = |member: Arc<Member>| call(|| Ok(member.store.ping()?)).map_or(2, |()| 0);
    call(|| Ok(Member::find(store)?.map_or(1, ping))).unwrap_or(FAILURE)
}

/// Writes the name of the store's segment, cut to fit.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_get_hostname(
    store: mooncake_store_t,
    buf_out: *mut c_char,
    buf_len: usize,
) -> c_int {
    // SAFETY: the caller vouches for its buffer.
    code(|| unsafe { write_text(Member::of(store)?.store.name(), buf_out, buf_len) })
}

/// Over RDMA, all calls but `mooncake_store_put` need their buffers to be registered. A buffer must
/// stay allocated until it is unregistered.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_register_buffer(
    store: mooncake_store_t,
    buffer: *mut c_void,
    size: usize,
) -> c_int {
    code(|| {
        // SAFETY: the caller keeps the memory, as the header tells it to.
        let result = unsafe { Member::of(store)?.engine.register(&[span(buffer, size)]) };
        result.map_err(|error| Failure::new(INVALID, error))
    })
}

/// After success, the buffer may be freed.
#[unsafe(no_mangle)]
pub extern "C" fn mooncake_store_unregister_buffer(
    store: mooncake_store_t,
    buffer: *mut c_void,
) -> c_int {
    code(|| {
        let result = Member::of(store)?.engine.unregister(&[LocalAddr::of(buffer)]);
        result.map_err(|error| Failure::new(INVALID, error))
    })
}
