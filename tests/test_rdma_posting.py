"""What NICs are given, as counted by the verbs library of the benchmarks, which moves nothing."""

import json
from pathlib import Path

import numpy as np
import pytest

import kvferry
from doctor import examine
from peers import HOST, KIB, MIB, build_library
from wire import descriptor_of

SOURCE = Path(__file__).parents[1] / "benchmarks/instant_verbs.c"
COUNTS = "(ctypes.c_uint64 * 4 * 8).in_dll(ctypes.CDLL(None), 'instant_counts')"
DOORBELLS, REQUESTS, SIGNALS, BYTES = range(4)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(SOURCE, tmp_path_factory, "-Wl,-soname,libibverbs.so.1")


@pytest.fixture
def start_pair(library, start_peer):
    def start(devices="", launcher=(), **env):
        env = {"LD_PRELOAD": str(library), "KVFERRY_SAME_HOST": "0", **env}
        return [start_peer(env=env, transport=("rdma", devices), launcher=launcher) for _ in "ab"]

    return start


def write(pair, offsets, size):
    """Returns a row of counts for each NIC. The rails' own empty writes come before."""
    initiator, target = pair
    ends = [[end.base + at for at in offsets] for end in pair]
    call = "batch_transfer_sync_write", target.name, *ends, [size] * len(offsets)

    def counts_after_call():
        assert initiator.call(*call) == 0
        return np.array(initiator.eval(f"[list(nic) for nic in {COUNTS}]"))

    before = counts_after_call()
    counts = counts_after_call() - before
    assert counts[:, BYTES].sum() == size * len(offsets)
    return counts


def test_blocks_are_merged_and_chained(start_pair):
    pair = start_pair()
    assert write(pair, range(0, 128 * KIB, KIB), KIB)[0, :BYTES].tolist() == [1, 1, 1]
    assert write(pair, range(0, 2560 * KIB, 2 * KIB), KIB)[0, REQUESTS] == 1280
    counts = write(pair, range(0, 1024 * KIB, 2 * KIB), KIB)
    assert counts[0, DOORBELLS] == counts[0, SIGNALS] == 4


def test_host_memory_of_one_host_leaves_the_nics_alone(start_pair):
    initiator, target = start_pair(KVFERRY_SAME_HOST="1")
    initiator.memory[:MIB] = 7
    assert initiator.call("transfer_sync_write", target.name, initiator.base, target.base, MIB) == 0
    assert target.memory[:MIB].all() and not initiator.eval(f"sum(map(sum, {COUNTS}))")


def test_short_queue_is_never_overrun(start_pair):
    counts = write(start_pair(INSTANT_DEPTH="16"), range(0, 4000 * KIB, 2 * KIB), KIB)
    assert counts[0, DOORBELLS] >= 2000 // 16


def assert_stripes(pair, nics):
    # Rails open in the background.
    for _ in range(100):
        shares = write(pair, [0], 64 * MIB)[:, BYTES]
        if shares[nics].min() >= 32 * MIB // len(nics):
            break
    assert shares[nics].min() >= 32 * MIB // len(nics) and shares[nics].sum() == 64 * MIB


def test_transfer_is_striped_over_the_named_nics(start_pair):
    assert_stripes(start_pair(INSTANT_NICS="8"), range(8))
    assert_stripes(start_pair(" instant6, instant1,absent", INSTANT_NICS="8"), [1, 6])


def test_matrix_decides_which_nics_are_preferred(start_pair, tmp_path):
    row, path = [["instant2", "instant3"], ["instant0"]], tmp_path / "matrix.json"
    matrix = {location: row for location in ["*", *(f"cpu:{node}" for node in range(16))]}
    path.write_text(json.dumps(matrix, indent=1), "utf-8-sig", newline="\r\n")
    assert_stripes(start_pair(INSTANT_NICS="8", MC_CUSTOM_TOPO_JSON=str(path)), [2, 3])


def test_unusable_matrix_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "matrix.json").write_text('{"cpu:0": ["mlx5_0"]}')
    monkeypatch.setenv("MC_CUSTOM_TOPO_JSON", str(path))
    with pytest.raises(kvferry.InvalidInputError, match=r"MC_CUSTOM_TOPO_JSON.*write it as"):
        kvferry.Engine(HOST, protocol="rdma")


def test_region_is_split_at_the_nics_limit(start_pair):
    pair = start_pair(INSTANT_REGION=str(24 * MIB))
    lengths = [buffer["length"] for buffer in descriptor_of(pair[1].port)["buffers"]]
    assert lengths == [24 * MIB, 24 * MIB, 16 * MIB]
    assert write(pair, [24 * MIB - 1], 2)[0, REQUESTS] == 2


def test_regions_beyond_one_descriptor_are_reached(start_pair):
    initiator, target = start_pair(INSTANT_NICS="8")
    last = target.run("""
        more = ctypes.create_string_buffer(20_000 * 64)
        starts = [ctypes.addressof(more) + 64 * n for n in range(20_000)]
        assert engine.batch_register_memory(starts, [32] * len(starts)) == 0
        result = starts[-1]
    """)
    assert len(descriptor_of(target.port)["buffers"]) < 20_000
    assert initiator.call("transfer_sync_write", target.name, initiator.base, last, 32) == 0
    assert initiator.call("transfer_sync_write", target.name, initiator.base, last, 33) == -1


def test_peers_that_have_left_make_room_on_a_full_nic(start_pair):
    initiator, target = start_pair(INSTANT_PAIRS="6")
    codes = initiator.run(f"""
        result = []
        for _ in range(10):
            engine = TransferEngine()
            assert engine.initialize(host, metadata, protocol, devices) == 0
            assert engine.register_memory(base, 8) == 0
            result.append(engine.transfer_sync_write({target.name!r}, base, {target.base}, 8))
    """)
    counts = initiator.eval(f"list({COUNTS}[0])")
    assert codes == [0] * 10 and counts[BYTES] == 80


def counter(peer, name, count=1):
    values = peer.eval(f"list((ctypes.c_uint64 * {count}).in_dll(ctypes.CDLL(None), {name!r}))")
    return values if count > 1 else values[0]


def with_sysfs(folder, files):
    """A launcher under which /sys/class has only `files`."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    script = 'mount --bind "$0" /sys/class && exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, folder


def gids(*last_halves):
    """The first two GIDs of instant0 are of other namespaces, and the third is of this one."""
    texts = [f"{'0000:' * 5}{it}" if it else ":".join(["0000"] * 8) for it in last_halves]
    return {f"infiniband/instant0/ports/1/gids/{at}": text for at, text in enumerate(texts)}


@pytest.mark.parametrize(
    ("files", "finding"),
    [
        (gids("ffff:c612:0001", "ffff:c612:0101", "ffff:7f00:0001"), "GID 2 is ::ffff:127.0.0.1, "),
        (gids(None, None, "ffff:7f00:0001"), "GID 2 is ::ffff:127.0.0.1, "),
        (gids(None, "ffff:c612:0101", None), "GID 1 is ::ffff:198.18.1.1 (of another network"),
        (gids(None, None, None), "is left out: the NIC has no GID for this network namespace"),
    ],
)
def test_gid_is_one_that_this_namespace_has_and_sysfs_shows(library, tmp_path, files, finding):
    assert finding in examine(launcher=with_sysfs(tmp_path, files), LD_PRELOAD=str(library))


@pytest.mark.parametrize("port_count", [2, 4])
def test_every_port_of_a_bond_carries_its_share(start_pair, tmp_path, port_count):
    files = gids(None, None, "ffff:7f00:0001") | {
        "infiniband/instant0/ports/1/gid_attrs/ndevs/2": "bond0.7",
        "net/bond0.7/lower_bond0/bonding/slaves": " ".join(f"eth{it}" for it in range(port_count)),
    }
    pair = start_pair(launcher=with_sysfs(tmp_path, files), INSTANT_PORTS=str(port_count))
    write(pair, [0], 64 * MIB)
    shares = counter(pair[0], "instant_port_bytes", 4)[:port_count]
    assert shares == [128 * MIB // port_count] * port_count


def test_get_posts_no_memory_fence_and_checks_its_token_once(start_pair):
    peer, _ = start_pair(INSTANT_GBITS="400")
    peer.run(f"""
        import kvferry
        def start(**options):
            return kvferry.Store(engine=kvferry.Engine(host, protocol="rdma"), **options)
        holder = start(segment="32MB")
        client = start(master=holder.master)
        buffer = client._engine.allocate({8 * MIB})
        client.put("key", buffer)
        client.get_into("key", buffer)
    """)
    before = counter(peer, "instant_fence_count"), peer.eval(f"{COUNTS}[0][{BYTES}]")
    assert peer.eval("client.get_into('key', buffer)") == 8 * MIB
    after = counter(peer, "instant_fence_count"), peer.eval(f"{COUNTS}[0][{BYTES}]")
    assert np.subtract(after, before).tolist() == [0, 8 * MIB + 8]


def test_settings_of_mooncakes_deployments_have_their_effect(start_pair):
    pair = start_pair(MC_IB_SL="-1", MC_PKEY_INDEX="1", INSTANT_PKEY="1")
    assert write(pair, [0], KIB)[0, REQUESTS] == 1 and counter(pair[0], "instant_relaxed_count")
    assert counter(start_pair(MC_IB_PCI_RELAXED_ORDERING="0")[0], "instant_relaxed_count") == 0


def test_only_a_store_keeps_to_its_own_list_of_nics(start_pair, master):
    peer, _ = start_pair(INSTANT_NICS="3", MC_MS_FILTERS="instant1, instant2")
    port = peer.run(f"""
        from mooncake.store import MooncakeDistributedStore
        store = MooncakeDistributedStore()
        assert store.setup(host, metadata, 0, 0, "rdma", "", {master.address!r}) == 0
        result = store._membership.engine._native.port
    """)
    names = [[nic["name"] for nic in descriptor_of(it)["devices"]] for it in (peer.port, port)]
    assert names == [["instant0", "instant1", "instant2"], ["instant1", "instant2"]]


def test_forced_rdma_never_falls_to_tcp(start_pair, peer, monkeypatch, capfd):
    initiator, _ = pair = start_pair(MC_FORCE_HCA="1")
    write(pair, [0], KIB)
    # This one has no RDMA, and the next has no rail that opens.
    for other in peer, start_pair(INSTANT_PKEY="1")[0]:
        assert (
            initiator.call("transfer_sync_write", other.name, initiator.base, other.base, 8) == -1
        )
        assert "MC_FORCE_HCA is set, so TCP is not used" in capfd.readouterr().err
    monkeypatch.setenv("MC_FORCE_HCA", "1")
    with pytest.raises(kvferry.Error, match="MC_FORCE_HCA is set, but rdma is not available"):
        kvferry.Engine(HOST, devices="absent")


def test_doctor_explains_efa_and_counts_locked_memory_for_each_nic(library):
    assert "it is an AWS EFA" in examine(LD_PRELOAD=str(library), INSTANT_VENDOR=str(0x1D0F))
    launcher = "prlimit", f"--memlock={4 * MIB}", "setpriv", "--bounding-set=-ipc_lock"
    report = examine(launcher=launcher, LD_PRELOAD=str(library), INSTANT_NICS="8")
    assert "RDMA can register only 512.00 KiB" in report
