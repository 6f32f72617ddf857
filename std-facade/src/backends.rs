//! The one file that names the backends. It starts those that the build, the settings and the
//! machine allow, and ranks them. A backend whose feature is off is just missing from the list.

use crate::{
    config::{Config, Protocol},
    node::Identity,
    transports::Transports,
};
use kvferry_hal::{
    Descriptor, DeviceMemory, Error, ErrorKind, Peer, Regions, Result, Staging, Transport,
};
#[cfg(feature = "rdma")]
use kvferry_hal_rdma::{Rdma, Selection};
#[cfg(feature = "shm")]
use kvferry_hal_shm::Shm;
use kvferry_hal_tcp::Tcp;
use kvferry_os::{
    device_service::DeviceService, executor::Workers, expiry::Expiries, listener::Listener,
};
use log::Level;
use std::sync::{Arc, Weak};

type Library = &'static dyn DeviceMemory;

/// Backends of the program's own, for [`Engine::start_with`](crate::Engine::start_with).
#[derive(Default)]
#[non_exhaustive]
pub struct Extensions {
    /// Transports that are tried in this order, before the engine's own. Each serves one engine.
    pub transports: Vec<Arc<dyn Transport>>,
    /// A kind of device, in place of CUDA and ACL. It needs the feature `cuda`, `ascend` or `rdma`,
    /// each of which brings staging.
    pub device_memory: Option<&'static dyn DeviceMemory>,
}

/// The parts of an engine that its backends are given.
pub(crate) struct Context<'a> {
    pub(crate) config: &'a Config,
    pub(crate) identity: &'a Identity,
    pub(crate) workers: &'a Arc<Workers>,
    pub(crate) regions: Weak<dyn Regions>,
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub(crate) core_count: usize,
}

/// The backends that diagnostics ask for by name.
#[derive(Default)]
pub(crate) struct Backends {
    #[cfg(feature = "rdma")]
    rdma: Option<Arc<Rdma>>,
    #[cfg(feature = "shm")]
    shm: Option<Arc<Shm>>,
}

/// What an engine with some settings would find.
pub struct Machine {
    /// The machine's NICs, or why it can have none.
    pub nics: Result<Vec<Nic>, String>,
    /// The name of each vendor's library, and why it cannot be used, if it cannot.
    pub libraries: Vec<(&'static str, Option<String>)>,
}

/// One RDMA device.
pub struct Nic {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its GID and its MTU, or why it is left out.
    pub port: Result<String, String>,
    /// The memory that prefers it, such as `cpu:0`.
    pub near: Vec<String>,
    /// Whether the settings name it.
    pub is_asked: bool,
}

/// How one rail to a peer has done in a trial.
pub struct Rail {
    /// The name of our NIC.
    pub ours: String,
    /// The name of the peer's NIC.
    pub theirs: String,
    /// The bytes that were read, or what failed and the likely cause.
    pub outcome: Result<u64, String>,
}

/// Fails only on a wrong setting. A backend that the machine lacks gets a warning, unless a setting
/// demands it.
pub(crate) fn start(
    context: &Context<'_>,
    data_port: Listener,
    Extensions { transports: mut ranked, device_memory }: Extensions,
) -> Result<(Transports, Backends)> {
    if device_memory.is_some() && cfg!(not(feature = "_staging")) {
        return Err(Error::invalid("a device needs the feature `cuda`, `ascend` or `rdma`"));
    }
    #[cfg_attr(not(any(feature = "rdma", feature = "shm")), expect(unused_mut))]
    let mut backends = Backends::default();
    // The same-host path ranks above RDMA, but starts after it: nothing may fail once it has tasks.
    #[cfg(any(feature = "ascend", feature = "shm"))]
    let own_count = ranked.len();
    let is_rdma_forced = context.config.rdma.is_forced;
    if is_rdma_forced && context.config.force_tcp {
        return Err(Error::invalid("MC_FORCE_HCA and MC_FORCE_TCP are both set; unset one"));
    }
    let mut has_rdma = false;
    if is_rdma_forced || wants_rdma(context.config) {
        #[cfg(feature = "rdma")]
        let started =
            start_rdma(context)?.map(|rdma| ranked.push(backends.rdma.insert(rdma).clone()));
        #[cfg(not(feature = "rdma"))]
        let started = Err::<(), _>(NO_RDMA);
        match started {
            Ok(()) => has_rdma = true,
            Err(cause) if is_rdma_forced => {
                let cause = format!("MC_FORCE_HCA is set, but rdma is not available: {cause}");
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            Err(cause) if context.config.is_rdma_optional() => log::info!("no RDMA: {cause}"),
            Err(cause) => log::warn!(
                "rdma is not available, so transfers between hosts use TCP, which is slower: {cause}"
            ),
        }
    }
    let expiries = Arc::<Expiries>::default();
    #[cfg(feature = "shm")]
    if context.config.same_host {
        match start_shm(context, &expiries) {
            Ok(shm) => ranked.insert(own_count, backends.shm.insert(shm.into()).clone()),
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return Err(error);
            }
            Err(error) => log::warn!("peers of this host use TCP, which is slower: {error}"),
        }
    }
    let library = device_memory.or_else(|| choose_library(context.config));
    #[cfg(feature = "ascend")]
    ranked.splice(own_count..own_count, start_hixl(context, library, &data_port));
    let awaits_default_stream = context.config.awaits_default_stream && !has_rdma;
    let (staging, devices) =
        start_staging(context, library, awaits_default_stream, &expiries).unzip();
    ranked.push(Arc::new(start_tcp(context, data_port, (expiries, devices))));
    let mut transports = Transports::new(ranked, staging);
    transports.forbids_tcp = is_rdma_forced;
    Ok((transports, backends))
}

#[cfg(feature = "ascend")]
fn start_hixl(
    Context { config, identity, workers, regions, .. }: &Context<'_>,
    library: Option<Library>,
    data_port: &Listener,
) -> Vec<Arc<dyn Transport>> {
    let is_wanted = config.uses_hixl && !config.force_tcp;
    if !is_wanted || library.is_none_or(|library| library.name() != "npu") {
        return Vec::new();
    }
    let engine = kvferry_hal_ascend::hixl::EngineInfo {
        instance: identity.instance,
        address: (data_port.ip, 0).into(),
        ports: config.ports.clone(),
        access: config.access(),
        regions: regions.clone(),
        npu_index: config.npu_index(),
        uses_ipc: config.same_host,
        connect_timeout: config.connect_timeout,
    };
    kvferry_hal_ascend::hixl::start(engine, workers)
}

fn start_tcp(
    Context { config, identity, workers, regions, .. }: &Context<'_>,
    listener: Listener,
    devices: (Arc<Expiries>, Option<Arc<dyn DeviceService>>),
) -> Tcp {
    let settings = kvferry_hal_tcp::Settings {
        host: identity.host.clone(),
        instance: identity.instance,
        access: config.access(),
        timeout: config.timeout,
        connect_timeout: config.connect_timeout,
        forces_mooncake_v1: config.force_mooncake_v1,
    };
    Tcp::start(settings, listener, workers, regions.clone(), devices)
}

#[cfg(feature = "shm")]
fn start_shm(
    Context { config, identity, workers, regions, core_count }: &Context<'_>,
    expiries: &Arc<Expiries>,
) -> Result<Shm> {
    Shm::start(kvferry_hal_shm::EngineInfo {
        socket_dir: config.socket_dir.clone(),
        is_listed: identity.is_listed,
        core_count: *core_count,
        connect_timeout: config.connect_timeout,
        regions: regions.clone(),
        workers: (*workers).clone(),
        expiries: expiries.clone(),
    })
}

#[cfg(not(feature = "rdma"))]
const NO_RDMA: &str = "this build lacks RDMA";

fn wants_rdma(config: &Config) -> bool {
    match config.protocol {
        _ if config.force_tcp => false,
        Protocol::TCP => false,
        Protocol::RDMA | Protocol::ASCEND => true,
        other => {
            log::warn!(
                "{other} is not available, so transfers between hosts use TCP, which is slower"
            );
            false
        }
    }
}

/// The outer error is a wrong setting. The inner one says why this machine cannot use RDMA.
#[cfg(feature = "rdma")]
fn start_rdma(
    Context { config, identity, workers, .. }: &Context<'_>,
) -> Result<Result<Arc<Rdma>>> {
    let engine = kvferry_hal_rdma::EngineInfo {
        name: identity.name.clone(),
        is_listed: identity.is_listed,
        instance: identity.instance,
        timeout: config.timeout,
        connect_timeout: config.connect_timeout,
        workers: (*workers).clone(),
    };
    let start = |selection: Selection| {
        // Under a limit, memory could fail to register that TCP would have taken.
        let has_nic = || selection.nic_reports().iter().any(|nic| nic.port.is_ok());
        if config.is_rdma_optional() && !kvferry_os::memory::may_pin_any_memory() && has_nic() {
            let cause = "pinned memory is limited; lift `ulimit -l`, or name the NICs";
            log::warn!("the host's RDMA NICs are not used, since {cause}");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        Rdma::new(selection, engine).map(Arc::new)
    };
    Ok(select_nics(config)?.and_then(start))
}

/// The errors are as in `start_rdma`.
#[cfg(feature = "rdma")]
fn select_nics(config: &Config) -> Result<Result<Selection>> {
    let (given, mut settings) = (&config.rdma, kvferry_hal_rdma::Settings::default());
    settings.port = given.port.unwrap_or(settings.port);
    settings.gid_index = given.gid_index;
    settings.mtu = given.mtu.unwrap_or(settings.mtu);
    settings.traffic_class = given.traffic_class.unwrap_or(settings.traffic_class);
    settings.service_level = given.service_level.unwrap_or(settings.service_level);
    settings.retry_count = given.retry_count.unwrap_or(settings.retry_count);
    settings.region_len_max = given.region_len_max.unwrap_or(settings.region_len_max);
    settings.pair_count = given.pair_count.unwrap_or(settings.pair_count);
    settings.partition_index = given.partition_index.unwrap_or(settings.partition_index);
    settings.has_relaxed_ordering =
        given.has_relaxed_ordering.unwrap_or(settings.has_relaxed_ordering);
    settings.may_fall_back = !given.is_forced;
    let names = given.named_nics(&config.devices);
    Ok(Selection::open(settings, &names, given.load_matrix()?).map_err(Error::from))
}

#[cfg_attr(not(feature = "_staging"), expect(unused_variables))]
fn start_staging(
    Context { config, workers, regions, .. }: &Context<'_>,
    library: Option<Library>,
    awaits_default_stream: bool,
    expiries: &Arc<Expiries>,
) -> Option<(Arc<dyn Staging>, Arc<dyn DeviceService>)> {
    #[cfg(feature = "_staging")]
    {
        let stager = kvferry_staging::Stager::new(kvferry_staging::EngineInfo {
            library,
            regions: regions.clone(),
            workers: (*workers).clone(),
            expiries: expiries.clone(),
            access: config.access(),
            uses_ipc: config.same_host,
            awaits_default_stream,
            timeout: config.timeout,
            connect_timeout: config.connect_timeout,
        });
        let service = stager.device_service();
        Some((Arc::new(stager), service))
    }
    #[cfg(not(feature = "_staging"))]
    None
}

/// ACL if it is asked for or in use, then CUDA if this host has it, and then ROCm if it is in use.
fn choose_library(config: &Config) -> Option<Library> {
    let is_protocol = config.protocol == Protocol::ASCEND;
    match ascend(is_protocol || config.name.contains(":npu_")) {
        Some(Ok(library)) => return Some(library),
        Some(Err(cause)) => log::log!(
            if is_protocol && !config.force_tcp { Level::Warn } else { Level::Info },
            "ascend is not available, so only host memory moves, by TCP or RDMA: {cause}"
        ),
        None => {}
    }
    let found = cuda().inspect_err(|cause| log::debug!("GPU memory cannot move: {cause}")).ok();
    #[cfg(feature = "cuda")]
    let found = found.or_else(|| Some(kvferry_hal_cuda::Rocm::find()?));
    found
}

/// `None` unless ACL `is_asked` for, or this process already uses it.
fn ascend(is_asked: bool) -> Option<Result<Library, &'static str>> {
    #[cfg(feature = "ascend")]
    {
        use kvferry_hal_ascend::Ascend;
        let load = || Ascend::load().map(|it| it as Library).map_err(|fault| fault.cause);
        (is_asked || Ascend::is_in_use()).then(load)
    }
    #[cfg(not(feature = "ascend"))]
    is_asked.then_some(Err("this build lacks it"))
}

fn cuda() -> Result<Library, String> {
    #[cfg(feature = "cuda")]
    return kvferry_hal_cuda::Cuda::load().map(|it| it as Library).map_err(|it| it.to_string());
    #[cfg(not(feature = "cuda"))]
    Err("this build lacks it".into())
}

/// What `kvferry doctor` says of this machine. Fails on a wrong setting.
#[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
pub fn inspect_machine(config: &Config) -> Result<Machine> {
    #[cfg(feature = "rdma")]
    let nics = select_nics(config)?.map_err(|error| error.to_string()).map(|selection| {
        let asked = config.rdma.named_nics(&config.devices);
        let nic = |kvferry_hal_rdma::NicReport { name, port, near }| Nic {
            is_asked: asked.contains(&name),
            name,
            port,
            near,
        };
        selection.nic_reports().into_iter().map(nic).collect()
    });
    #[cfg(not(feature = "rdma"))]
    let nics = Err(NO_RDMA.into());
    let acl_obstacle = ascend(true).and_then(Result::err).map(String::from);
    #[cfg_attr(not(feature = "ascend"), expect(unused_mut))]
    let mut libraries = vec![("CUDA", cuda().err()), ("ACL", acl_obstacle.clone())];
    #[cfg(feature = "ascend")]
    if acl_obstacle.is_none() {
        libraries.push(("HIXL", kvferry_hal_ascend::hixl::obstacle().map(String::from)));
    }
    Ok(Machine { nics, libraries })
}

/// The priority matrix that an engine with these settings would have, as JSON.
#[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
pub fn topology(config: &Config) -> Result<String> {
    #[cfg(feature = "rdma")]
    if let Ok(selection) = select_nics(config)? {
        return serde_json::to_string(selection.matrix()).map_err(Error::invalid);
    }
    Ok("{}".into())
}

#[cfg_attr(not(all(feature = "rdma", feature = "shm")), allow(unused_variables))]
impl Backends {
    /// Each RDMA NIC, and the bytes that are under way on it.
    pub(crate) fn nic_loads(&self) -> Vec<(String, u64)> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.rdma {
            return rdma.loads();
        }
        Vec::new()
    }

    /// The NUMA nodes that have one of the NICs.
    pub(crate) fn near_nodes(&self) -> Vec<u32> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.rdma {
            return rdma.near_nodes();
        }
        Vec::new()
    }

    /// Reads from `peer` over every rail. The list is empty unless both ends have RDMA.
    pub(crate) fn check_rails(&self, peer: &Peer) -> Result<Vec<Rail>> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = self.rdma.as_ref().filter(|it| it.obstacle(&peer.descriptor).is_none())
        {
            let rail = |kvferry_hal_rdma::RailReport { ours, theirs, outcome }| Rail {
                ours,
                theirs,
                outcome,
            };
            return Ok(rdma.check_rails(peer)?.into_iter().map(rail).collect());
        }
        Ok(Vec::new())
    }

    /// Why the same-host path does not reach `peer`, if it does not.
    pub(crate) fn same_host_obstacle(&self, peer: &Descriptor) -> Option<String> {
        if peer.kvferry.is_none() {
            return Some("the peer is not kvferry".into());
        }
        #[cfg(feature = "shm")]
        if !Shm::is_offered_by(peer) {
            return Some("the peer has it off; see its KVFERRY_SAME_HOST and its log".into());
        } else if let Some(shm) = &self.shm {
            return shm.obstacle(peer);
        }
        Some("this end has it off; see KVFERRY_SAME_HOST and the log".into())
    }

    /// Why RDMA does not reach `peer`, if it does not.
    pub(crate) fn rdma_obstacle(&self, peer: &Descriptor) -> Option<String> {
        #[cfg(feature = "rdma")]
        if let Some(rdma) = &self.rdma {
            return rdma.obstacle(peer);
        } else if !Rdma::is_offered_by(peer) {
            return Some("neither end has it; both need a NIC and the protocol rdma".into());
        }
        Some("this end lacks it; it needs a NIC and the protocol rdma".into())
    }
}
