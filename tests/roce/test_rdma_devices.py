"""Simulated devices behind Soft-RoCE, staged and by GPUDirect."""

import pytest
from links import OURS, THEIRS, carried, nics, set_links

from devices import TCP_ONLY, check_blocks, check_both_ways, check_conformance, prepared
from peers import KIB, MIB, eventually


@pytest.fixture
def start_pair(start_device_peer):
    def start(vendor, *settings):
        # Without the same-host path, two processes of one VM do not copy from device to device.
        options = {"nbytes": 4 * MIB, "env": TCP_ONLY}
        ends = zip(settings, (OURS[:1], THEIRS[:1]), strict=True)
        return [start_device_peer(vendor, it, nics=nics(links), **options) for it, links in ends]

    return start


def copy_count(end):
    counts = end.counts()
    return counts["batches"] + counts["queued_singles"] + counts["entries"]


def test_npus_are_staged_at_both_ends(start_pair):
    initiator, target = ends = start_pair("npu", "", "")
    with carried(2 * MIB, OURS[:1]), carried(2 * MIB, THEIRS[:1]):
        assert check_conformance(ends, ["device", "device"], long_len=2 * MIB + 1) == "rdma"
    for starts in [initiator.base, target.device], [initiator.device, target.base]:
        assert check_both_ways(ends, starts, count=8) == "rdma"
    assert all(copy_count(end) > 0 == end.counts()["pageable"] for end in ends)


def test_gpu_direct_needs_no_copy_until_its_rails_are_lost(start_pair, capfd):
    initiator, target = ends = start_pair("cuda", "dmabuf", "peermem")
    with carried(256 * KIB, OURS[:1]), carried(256 * KIB, THEIRS[:1]):
        assert check_both_ways(ends, count=8) == "rdma"
    assert copy_count(initiator) == copy_count(target) == 0

    # A dma-buf is of whole pages, and this region is not. The target's is taken in neither way.
    target.set("")
    starts = [end.eval(f"card.allocate({MIB})") + 320 for end in ends]
    assert [
        end.call("register_memory", at, MIB // 2) for end, at in zip(ends, starts, strict=True)
    ] == [0, 0]
    assert check_both_ways(ends, starts, count=8) == "rdma"
    assert copy_count(initiator) == 0 < copy_count(target)
    assert capfd.readouterr().err.count("for GPUDirect") == 1

    set_links("down", *OURS)
    mixed = [(initiator.base, target.base, KIB), (initiator.device, target.base + KIB, KIB)]
    assert initiator.move(target, True, mixed) == "tcp"
    assert check_blocks(ends, [end.device for end in ends], True, 32 * KIB, 8) == "tcp"
    assert copy_count(initiator) > 0


def test_register_does_not_wait_for_ever_for_a_stuck_device(start_device_peer):
    options = {"nbytes": MIB, "env": TCP_ONLY | {"KVFERRY_TIMEOUT": "8"}}
    end = start_device_peer("cuda", "", nics=nics(OURS[:1]), **options)
    spare = end.eval(f"card.allocate({MIB})")
    end.set("stall")
    # One copy for each of the device's threads.
    write = prepared(end, True, [end.device], [end.base], [KIB])
    end.run(f"stuck = [native.spawn({write}, None) for _ in range(2)]")
    eventually(lambda: end.counts()["waiting"] == 2)
    assert "stuck" in end.eval(f"cards.attempt(lambda: native.register([{spare}], [{MIB}], '*'))")
    end.set("")


def test_on_one_host_only_device_memory_takes_the_nics(start_device_peer):
    options = {"nbytes": MIB, "env": {"KVFERRY_SAME_HOST": "1"}}
    initiator, target = ends = [
        start_device_peer("cuda", "dmabuf", nics=nics(it[:1]), **options) for it in (OURS, THEIRS)
    ]
    for _ in range(2):
        assert check_both_ways(ends, [initiator.base, target.base], count=8) == "cross-memory"
        assert check_both_ways(ends, [initiator.device, target.base], count=8) == "rdma"
    assert copy_count(initiator) == 0
    set_links("down", *OURS)
    assert check_both_ways(ends, [initiator.device, target.base], count=8) == "cross-memory"


def test_on_one_host_short_blocks_take_the_nics_and_long_ones_ipc(start_device_peer):
    options = {"nbytes": 4 * MIB, "env": {"KVFERRY_SAME_HOST": "1"}}
    ends = [
        start_device_peer("cuda", "dmabuf", nics=nics(it[:1]), **options) for it in (OURS, THEIRS)
    ]
    for size, count, path in (
        (1152, 100, "rdma"),
        (1152, 8, "device-ipc"),
        (32 * KIB, 100, "device-ipc"),
    ):
        assert check_both_ways(ends, size=size, count=count) == path


def test_target_counts_what_its_bounce_ring_has_served(start_pair):
    initiator, target = start_pair("npu", "", "")
    assert initiator.move(target, True, [(initiator.base, target.device, 64 * KIB)]) == "rdma"
    eventually(lambda: target.eval("native.stats()[2:4]") == [0, 64 * KIB])


def test_ascend_finds_the_hosts_nics_and_takes_a_number_for_an_npu(start_device_peer, capfd):
    """As vLLM-Ascend starts it: with no device name, or with the NPU's index."""
    filtered = {"nics": "0", "env": {"MC_TE_FILTERS": nics(THEIRS[:1])}}
    initiator, target = ends = [
        start_device_peer("npu", nbytes=MIB, **options) for options in ({}, filtered)
    ]
    assert target.eval(f"native.missing_nics({nics(THEIRS)!r})") == [nics(THEIRS[1:])]
    assert check_both_ways(ends, count=8) == "rdma"
    # Nobody has asked for RDMA, so its rule that local memory be registered does not hold.
    assert initiator.call("unregister_memory", initiator.base) == 0
    assert check_both_ways(ends, [initiator.base, target.base], count=8) == "rdma"
    [warning] = capfd.readouterr().err.splitlines()
    assert "libcann_hixl.so is missing" in warning
