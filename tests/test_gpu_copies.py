"""What the CUDA driver is asked to do, as counted by the simulator."""

import numpy as np
import pytest

from devices import SOURCES, TCP_ONLY, check_both_ways
from peers import KIB, MIB, build_library, eventually, noise

on_each_path = pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "ipc"])


@pytest.fixture
def start_pair(start_device_peer):
    def start(*settings, **options):
        return [start_device_peer("cuda", *settings, index=index, **options) for index in (0, 1)]

    return start


def write(ends, here, there, size):
    """Checks the bytes, and gives how many copies each driver was asked for."""
    initiator, target = ends
    data, expected = noise(initiator.nbytes), np.zeros(target.nbytes, np.uint8)
    initiator.put(initiator.device, data)
    target.put(target.device, expected)
    blocks = zip(initiator.device + here, target.device + there, [size] * len(here), strict=True)
    assert "Error" not in initiator.move(target, True, blocks)
    within = np.arange(size)
    expected[there[:, None] + within] = data[here[:, None] + within]
    assert np.array_equal(target.get(target.device, target.nbytes), expected)
    return [end.counts()["entries"] for end in ends]


def runs(seed, run_count, run_len, size):
    """The offsets of blocks that lie in runs of neighbours, at random places."""
    places = np.random.default_rng(seed).choice(run_count * 5 // 4, run_count, replace=False)
    return ((places * (run_len + 1))[:, None] + np.arange(run_len)).ravel() * size


@on_each_path
def test_neighbours_are_one_copy(start_pair, env):
    counts = write(start_pair(env=env), *(runs(seed, 1000, 100, 128) for seed in (1, 2)), 128)
    assert 900 <= max(counts) <= 1200


@on_each_path
def test_regular_pattern_is_one_strided_copy(start_pair, env):
    rows = np.arange(1000)
    assert max(write(start_pair(env=env), rows * 2048, rows * 4096 + 8, 1000)) <= 2


def test_neighbours_in_two_allocations_stay_apart(start_pair):
    initiator, target = start_pair()
    first, second = (initiator.eval(f"card.allocate({2 * MIB})") for _ in range(2))
    assert second == first + 2 * MIB
    # Each side of the boundary has two neighbours.
    blocks = [(second + at * KIB, target.device + (at + 2) * KIB, KIB) for at in range(-2, 2)]
    assert initiator.move(target, True, blocks) == "device-ipc"
    assert initiator.counts()["entries"] == 2


def test_pitch_that_is_refused_leaves_the_rows_to_a_batch(start_pair):
    ends, rows = start_pair("deny:cuMemcpy2DAsync_v2"), np.arange(100)
    assert write(ends, rows * 2048, rows * 4096, 1000) == [100, 0]
    assert ends[0].counts()["batches"] == 1


@on_each_path
def test_blackwell_gets_no_batch_call(start_pair, env):
    ends = start_pair("blackwell", env=env)
    write(ends, *(runs(seed, 100, 1, KIB) for seed in (1, 2)), KIB)
    assert [end.counts()["batches"] for end in ends] == [0, 0]


def queue_fill(end, value):
    """Queues a copy into the device on the default stream, and does not wait for it."""
    end.memory[:KIB] = value
    ends = f"ctypes.c_void_p({end.device}), ctypes.c_void_p({end.base})"
    end.run(f"card.call('cuMemcpyAsync', {ends}, ctypes.c_size_t({KIB}), None)")


@on_each_path
@pytest.mark.parametrize("verb", ["write", "read"])
def test_raw_pointer_gives_what_the_default_stream_has_queued(start_pair, env, verb):
    initiator, target = ends = start_pair(env=env)
    queue_fill(initiator, 1)
    queue_fill(target, 2)
    moved = f"transfer_sync_{verb}", target.name, initiator.device, target.device, KIB
    assert initiator.call(*moved) == 0
    for end in ends:
        end.run("card.call('cuStreamSynchronize', None)")
        assert (end.get(end.device, KIB) == (1 if verb == "write" else 2)).all()


@on_each_path
@pytest.mark.parametrize("busy", [0, 1], ids=["initiator", "target"])
def test_default_stream_that_never_ends_holds_up_only_its_transfer(start_pair, env, busy):
    initiator, target = ends = start_pair(env=env | {"KVFERRY_TIMEOUT": "1"})
    ends[busy].set("busy")
    assert "Error" in initiator.move(target, False, [(initiator.device, target.device, KIB)])
    assert [end.call("unregister_memory", end.device) for end in ends] == [0, 0]


def test_expandable_segments_are_shared_and_given_back(start_pair):
    initiator, target = ends = start_pair("expandable shareable")
    # A region that starts inside one chunk, and ends inside another.
    start, nbytes = target.device + 3 * MIB, 6 * MIB
    assert target.call("unregister_memory", target.device) == 0
    assert target.call("register_memory", start, nbytes) == 0
    assert check_both_ways(ends, [initiator.device, start], count=190) == "device-ipc"
    assert target.call("unregister_memory", start) == 0
    target.run(f"card.free({target.device})")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("sleepy", "sleep mode"), ("fail:cuMemMap", "cuMemMap"), ("deny:cuMemSetAccess", "Access")],
)
def test_virtual_memory_that_cannot_be_shared_is_staged(start_pair, settings, cause, capfd):
    assert check_both_ways(start_pair(f"expandable shareable {settings}")) == "cross-memory"
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(("env", "place"), [(TCP_ONLY, "device"), ({}, "device"), ({}, "host")])
def test_target_counts_what_it_has_served(start_pair, env, place):
    initiator, target = start_pair(env=env)
    for is_write, nbytes in (False, 5 * MIB), (True, 3 * MIB):
        initiator.move(target, is_write, [(initiator.start_of(place), target.device, nbytes)])
    eventually(lambda: target.eval("native.stats()[2:4]") == [5 * MIB, 3 * MIB])


def test_memory_of_an_amd_gpu_gets_an_error(start_peer, peer, tmp_path_factory, capfd):
    library = build_library(
        SOURCES / "hsa.c", tmp_path_factory, "-Wl,-soname,libhsa-runtime64.so.1"
    )
    ours = start_peer(env={"LD_PRELOAD": str(library)})
    start = ours.run("""
        allocate = ctypes.CDLL(None).sim_allocate
        allocate.restype = ctypes.c_void_p
        result = allocate()
    """)
    shared = peer.call("allocate_managed_buffer", KIB)
    for call in ("register_memory", start), ("transfer_sync_write", peer.name, start, shared):
        assert ours.call(*call, KIB) < 0
        assert "an AMD GPU's (ROCm), which is not supported" in capfd.readouterr().err
    assert ours.call("transfer_sync_write", peer.name, ours.base, shared, KIB) == 0
