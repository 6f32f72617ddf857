import os
from contextlib import ExitStack

import pytest

import cgroups
import devices
import hosts
import kvferry
import pools
import services
from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore
from peers import HOST, MIB, Peer


@pytest.fixture(autouse=True, scope="session")
def _state_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def tcp_only(monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")


@pytest.fixture
def ring_only(monkeypatch):
    """Each `Peer` listens as another user, so that it is reached through its ring alone."""
    monkeypatch.setenv("PEER_LISTENS_AS", "4321")


@pytest.fixture(params=["tcp", "same-host", "ring"])
def each_path(request):
    if request.param != "same-host":
        request.getfixturevalue(f"{request.param}_only")


@pytest.fixture
def start_peer():
    peers = []

    def start(*arguments, **options):
        peers.append(Peer(*arguments, **options))
        return peers[-1]

    yield start
    for peer in peers:
        peer.kill()


@pytest.fixture
def peer(start_peer):
    return start_peer()


@pytest.fixture
def start_limited_peer():
    with ExitStack() as stack:

        def start(limit, count=1):
            """A cgroup with a memory limit, and `count` peers in it."""
            cgroup = cgroups.Cgroup(limit)
            stack.callback(cgroup.delete)
            peers = [Peer(nbytes=MIB) for _ in range(count)]
            for peer in peers:
                stack.callback(peer.kill)
                cgroup.add(peer.process)
            return cgroup, *peers

        yield start


@pytest.fixture
def network():
    network = hosts.Network()
    yield network
    network.delete()


@pytest.fixture
def start_peer_on(start_peer):
    def start(host, *arguments, **options):
        """With the same-host path off, since all namespaces share one kernel."""
        env = {"KVFERRY_SAME_HOST": "0"} | options.pop("env", {})
        with host.entered():
            return start_peer(*arguments, **{"host": host.address, "env": env} | options)

    return start


@pytest.fixture
def mooncake_python():
    """An interpreter that has Mooncake's own wheel."""
    return os.environ.get("MOONCAKE_PYTHON") or pytest.fail("run the tests with scripts/test")


@pytest.fixture(params=["kvferry", "mooncake"])
def any_peer(request, start_peer):
    if request.param == "kvferry":
        return start_peer()
    python = request.getfixturevalue("mooncake_python")
    return start_peer(python, env={"MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535"})


@pytest.fixture
def engine():
    with kvferry.Engine(HOST) as engine:
        yield engine


@pytest.fixture
def impatient():
    with kvferry.Engine(HOST, timeout=0.5) as engine:
        yield engine


@pytest.fixture
def compat():
    engine = TransferEngine()
    assert engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0
    return engine


@pytest.fixture
def start_service(tmp_path_factory, monkeypatch):
    # Otherwise engines would list themselves under this machine's outward address.
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", HOST)
    with ExitStack() as stack:

        def start(kind, *arguments, **options):
            service = kind(tmp_path_factory.mktemp("service"), *arguments, **options)
            stack.callback(service.kill)
            service.start()
            return service

        yield start


@pytest.fixture(params=[services.Etcd, services.Redis, services.Http])
def service(request, start_service):
    return start_service(request.param)


@pytest.fixture
def start_engine():
    with ExitStack() as stack:
        yield lambda *names, **options: stack.enter_context(kvferry.Engine(*names, **options))


@pytest.fixture
def master(start_service):
    return start_service(pools.Master)


@pytest.fixture
def start_store():
    with ExitStack() as stack:

        def start(*arguments, **options):
            store = MooncakeDistributedStore()
            stack.callback(store.close)
            assert store.setup(*pools.setup_arguments(*arguments, **options)) == 0
            return store

        yield start


@pytest.fixture
def join():
    """Joins a pool with the native API."""
    with ExitStack() as stack:

        def join(master, segment=0, **options):
            return stack.enter_context(kvferry.Store(master.address, segment=segment, **options))

        yield join


@pytest.fixture
def store(master, start_store):
    return start_store(master, 64 * MIB)


@pytest.fixture(params=devices.VENDORS)
def vendor(request):
    return request.param


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    return devices.Simulator(os.environ.get("SIMULATORS") or tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def start_device_peer(simulator, tmp_path):
    """Each peer that is left must then exit cleanly, and none may have broken a vendor's rule."""
    peers, violations = [], tmp_path / "violations"

    def start(*arguments, **options):
        peers.append(devices.DevicePeer(simulator, violations, *arguments, **options))
        return peers[-1]

    yield start
    statuses = [peer.finish() for peer in peers if peer.process.poll() is None]
    assert not violations.exists(), violations.read_text()
    assert not any(statuses)


@pytest.fixture
def start_npus(start_device_peer):
    """Starts a peer that has HIXL on each of `hosts`, each with another NPU."""

    def start(hosts, *settings, **options):
        return [
            start_device_peer("npu", *settings, index=index, hixl_host=host, **options)
            for index, host in enumerate(hosts)
        ]

    return start
