//! The conformance suite, on each of the engine's own transports.

mod mock_device;
mod mooncake_proxy;
mod simulated_npu;

use kvferry::{
    Config, Engine, ErrorKind, Extensions, Path, Protocol,
    conformance::{Allocator, HostAllocator, Rig},
};
use mock_device::MockDevice;
use mooncake_proxy::Dialect;
use nix::libc;
use simulated_npu::Npu;
use std::{env, fs, process::Command};

/// Each pair has the initiator's memory first.
const STAGED: [(&dyn Allocator, &dyn Allocator); 3] =
    [(&MockDevice, &MockDevice), (&HostAllocator, &MockDevice), (&MockDevice, &HostAllocator)];

fn start(configure: impl Fn(&mut Config)) -> [Engine; 2] {
    [(); 2].map(|()| {
        let (mut config, mut extensions) =
            (Config::new("127.0.0.1").unwrap(), Extensions::default());
        config.same_host = false;
        configure(&mut config);
        extensions.device_memory = Some(&MockDevice);
        Engine::start_with(config, extensions).unwrap()
    })
}

fn check_staged(
    configure: impl Fn(&mut Config),
    path: Path,
    pairs: &[(&dyn Allocator, &dyn Allocator)],
) {
    for &(local, remote) in pairs {
        let [initiator, target] = start(&configure);
        let mut rig = Rig::new(&initiator, &target, path);
        (rig.local_allocator, rig.remote_allocator) = (local, remote);
        rig.check_all();
    }
}

#[test]
fn tcp() {
    let [initiator, target] = start(|_| ());
    Rig::new(&initiator, &target, Path::Tcp).check_all();
}

#[test]
fn tcp_with_staged_device_memory() {
    check_staged(|_| (), Path::Tcp, &STAGED);
}

/// A segment is in shared memory, and the suite's other memory is not.
#[test]
fn same_host() {
    let [initiator, target] = start(|config| config.same_host = true);
    Rig::new(&initiator, &target, Path::SharedMemory).check_fencing();
    let mut rig = Rig::new(&initiator, &target, Path::CrossMemory);
    rig.small_block_path = Path::SharedRing;
    rig.check_transfers();
    rig.check_closing();
}

/// Needs root, as the other tests of users do.
#[test]
fn same_host_ring_with_host_and_staged_device_memory() {
    let configure = |config: &mut Config| config.same_host = true;
    // From one device to another, a process copies by itself.
    let [_, mixed @ ..] = STAGED;
    for (local, remote) in [(&HostAllocator as _, &HostAllocator as _)].into_iter().chain(mixed) {
        let [initiator, target] = as_another_user(|| start(configure));
        let mut rig = Rig::new(&initiator, &target, Path::SharedRing);
        (rig.local_allocator, rig.remote_allocator) = (local, remote);
        rig.check_all();
    }
}

/// A socket keeps the user that opened it, so an engine that starts in `work` gives out only rings.
/// The system call changes the user of this thread alone, and the engine's threads inherit it.
fn as_another_user<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes no pointer.
    let become_user =
        |user: i64| assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, user, -1) }, 0);
    become_user(4321);
    let result = work();
    become_user(0);
    result
}

/// Mooncake's dialects have no fencing tokens, and version 1 refuses by hanging up.
#[test]
fn tcp_in_the_dialects_of_mooncake() {
    for (dialect, refusal) in [
        (Dialect::V2, ErrorKind::Refused),
        (Dialect::V1, ErrorKind::Unreachable),
        (Dialect::V1WithOneRequestEach, ErrorKind::Unreachable),
    ] {
        let [initiator, target] = start(|_| ());
        let proxy = mooncake_proxy::start(&target, dialect);
        let mut rig = Rig::new(&initiator, &target, Path::Tcp);
        (rig.target_name, rig.refusal) = (&proxy, refusal);
        rig.check_transfers();
    }
}

/// HCCS takes only huge pages, and a store's segment is reached by RoCE.
#[test]
fn hixl_on_the_simulator() {
    if simulated_npu::rerun_unless_simulated("hixl_on_the_simulator") {
        return;
    }
    for (path, is_huge) in [(Path::Hccs, true), (Path::NpuRoce, false)] {
        let npus = [0, 1].map(|index| Npu::new(index, is_huge));
        let [initiator, target] = [0, 1].map(|index| {
            let mut config = Config::new("127.0.0.1").unwrap();
            (config.protocol, config.devices) = (Protocol::ASCEND, index.to_string());
            config.same_host = false;
            Engine::start(config).unwrap()
        });
        let mut rig = Rig::new(&initiator, &target, path);
        (rig.local_allocator, rig.remote_allocator) = (&npus[0], &npus[1]);
        rig.check_transfers();
        if path == Path::NpuRoce {
            rig.check_fencing();
        }
        rig.check_closing();
    }
}

/// The test starts itself again in `scripts/roce-vm`.
#[test]
fn soft_roce_on_two_rails() {
    if env::var_os("ROCE_VM").is_none() {
        let mut vm = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/roce-vm"));
        return assert!(
            vm.arg(env::current_exe().unwrap()).arg("soft_roce").status().unwrap().success()
        );
    }
    let configure = |config: &mut Config| config.protocol = Protocol::RDMA;
    let [initiator, target] = start(configure);
    Rig::new(&initiator, &target, Path::Rdma).check_all();
    for nic in ["rxe0", "rxe1"] {
        let count = fs::read_to_string(format!(
            "/sys/class/infiniband/{nic}/ports/1/hw_counters/sent_pkts"
        ));
        assert!(count.unwrap().trim().parse::<u64>().unwrap() > 2000, "{nic} was not used");
    }
    check_staged(configure, Path::Rdma, &STAGED[..1]);
}
