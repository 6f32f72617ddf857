"""What NICs are given, as counted by the verbs library of the benchmarks, which moves nothing."""

import json
from pathlib import Path

import numpy as np
import pytest

import kvferry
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
    def start(devices="", **env):
        env = {"LD_PRELOAD": str(library), "KVFERRY_SAME_HOST": "0", **env}
        return [start_peer(env=env, transport=("rdma", devices)) for _ in range(2)]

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
    initiator, target = start_pair(INSTANT_PAIRS="3")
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
