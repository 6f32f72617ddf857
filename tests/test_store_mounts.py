"""Segments that are mounted after `setup`."""

import numpy as np
import pytest

from peers import KIB, MIB, address, eventually, noise, on_each_path
from pools import Master, holds, join, put

FAILED = {"ret": -1, "segment_ids": []}


@on_each_path
def test_peers_fill_mounted_memory_and_leave_it_alone_afterwards(master, start_peer, start_store):
    store, holder, value = start_store(master), start_peer(), noise(512 * KIB)
    join(holder, master)
    ids = holder.run(f"""
        import numpy
        lent = numpy.zeros({2 * MIB}, numpy.uint8)
        result = store.mount_segment(lent.ctypes.data, lent.nbytes, "tcp", "cpu:0")["segment_ids"]
    """)
    assert put(store, "k", value) == 0 and holds(store, "k", value)
    assert holder.eval("int(numpy.count_nonzero(lent))") == len(value)
    assert store.batch_put_session_start(["late"], [len(value)]) == [0]
    assert holder.eval(f"store.unmount_segment({ids}), store.unmount_segment({ids})") == [0, -1]
    late = ["late"], [[address(value)]], [[len(value)]], [[0]]
    assert store.batch_put_from_multi_buffer_ranges(*late)[0] < 0
    assert holder.eval("int(numpy.count_nonzero(lent))") == len(value)
    eventually(lambda: store.is_exist("k") == 0 and master.segments() == [])


def test_part_of_a_file_is_lent(master, start_store, tmp_path):
    store, path, value = start_store(master), tmp_path / "file", noise(MIB)
    path.write_bytes(bytes(3 * MIB))
    for size, offset in (4 * MIB, 0), (MIB, 1), (KIB, 0), (0, 0):
        assert store.mount_segment(str(path), size, offset) == FAILED
    assert store.mount_segment(path=str(path), size=MIB, offset=MIB)["ret"] == 0
    assert put(store, "k", value) == 0
    assert path.read_bytes() == bytes(MIB) + value.tobytes() + bytes(MIB)


@pytest.mark.parametrize("grace", [0, 1])
def test_pinned_objects_move_off_and_with_grace_all_do(master, start_store, start_peer, grace):
    store, value = start_store(master), noise(64 * KIB)
    mounted = store.allocate_and_mount_segment(MIB)
    assert mounted["allocated_size"] == master.metrics()["master_total_capacity_bytes"] == 4 * MIB
    assert put(store, "pinned", value, with_hard_pin=True) == put(store, "plain", value) == 0
    join(start_peer(), master, MIB)
    assert store.unmount_and_free_segment(mounted["segment_ids"], grace) == 0
    eventually(lambda: store.batch_probe_key(["pinned", "plain"]) == [1, grace])
    assert holds(store, "pinned", value)


def test_replicas_never_share_a_holder(master, start_store, start_peer):
    store, holder, value = start_store(master, MIB), start_peer(), noise(KIB)
    name = join(holder, master, MIB)
    assert holder.eval(f"store.allocate_and_mount_segment({MIB})['ret']") == 0
    assert (
        put(store, "k", value, replica_num=2, preferred_segments=[name, store.get_hostname()]) == 0
    )
    holder.kill()
    assert holds(store, "k", value)


def test_segment_beyond_the_hosts_memory_is_refused(store):
    assert store.allocate_and_mount_segment(1 << 42) == FAILED | {"allocated_size": 0}


def test_every_segment_of_a_holder_returns_after_the_masters_restart(master, start_store):
    store, values = start_store(master, 4 * MIB), noise(12 * MIB).reshape(3, -1)
    assert [store.allocate_and_mount_segment(4 * MIB)["ret"] for _ in range(2)] == [0, 0]
    for at, value in enumerate(values):
        assert put(store, f"k{at}", value, with_hard_pin=True) == 0
    master.kill()
    master.start()
    eventually(lambda: all(holds(store, f"k{at}", value) for at, value in enumerate(values)))


@pytest.mark.parametrize("same_host", ["0", "1"])
def test_device_memory_is_lent_and_fenced(
    start_service, start_store, start_device_peer, vendor, monkeypatch, same_host
):
    monkeypatch.setenv("KVFERRY_SAME_HOST", same_host)
    master = start_service(Master, "--put_start_discard_timeout_sec=1")
    store, holder, value = start_store(master), start_device_peer(vendor), noise(MIB)
    join(holder, master)
    ids, start = holder.run(f"""
        lent = card.allocate({2 * MIB})
        result = store.mount_segment(lent, {2 * MIB}, "tcp", "{vendor}:0")["segment_ids"], lent
    """)
    assert store.batch_put_session_start(["idle"], [2 * MIB]) == [0]
    eventually(lambda: put(store, "k", value) == 0, pause=0.1)
    late = ["idle"], [[address(value[1:])]], [[KIB]], [[0]]
    assert store.batch_put_from_multi_buffer_ranges(*late)[0] < 0
    assert holds(store, "k", value) and np.array_equal(holder.get(start, MIB), value)
    own = "store.put('own', b'value'), store.get('own') == b'value', len(store.get('k'))"
    assert holder.eval(own) == [0, True, MIB]
    assert holder.eval(f"store.unmount_segment({ids})") == 0
