"""The disk tier, on a disk that works."""

import json
import os
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kvferry
import pools
from disks import DiskNode, figure, mounted, put_all, readable, values, wait_until_written
from mooncake.store import MooncakeDistributedStore
from peers import KIB, MIB, address, eventually, on_each_path
from pools import PROGRAMS, Master, Node

STORED = Path(__file__).with_name("stored")


def run(*words):
    return subprocess.run([PROGRAMS / "kvferry", *map(str, words)], capture_output=True, text=True)


def cached_bytes(path):
    command = "fincore", "--bytes", "--noheadings", "--output=RES", path
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


@on_each_path
def test_batch_of_many_times_the_memory_is_put_and_read_whole(master, start_service, join):
    start_service(DiskNode, master)
    store = join(master)
    objects = values(200) | values(300, 77, "tiny") | values(3, 3 * MIB + 5, "larger")
    put_all(store, objects)
    assert store.get_many(list(objects)) == list(objects.values())
    assert figure(master, "evicted_key_count") == 0
    assert figure(master, "disk_loaded_bytes_total") > 16 * MIB


def test_mooncakes_calls_read_ranges_and_parts_from_the_disk(master, start_store, tmp_path):
    holder, store, objects = MooncakeDistributedStore(), start_store(master), values(64)
    arguments = pools.setup_arguments(master, MIB)
    assert holder.setup(*arguments, enable_ssd_offload=True, ssd_offload_path=str(tmp_path)) == 0
    assert all(store.put(key, value) == 0 for key, value in objects.items())
    wait_until_written(master)

    # A description leases the object, and so starts its prefetch.
    described = [store.get_replica_desc(key) for key in objects]
    on_disk = [it for it in described if not any(replica.is_memory_replica() for replica in it)]
    assert len(on_disk) >= 48 and all(it.is_local_disk_replica() for [it] in on_disk)

    back, keys = np.zeros((64, 10), np.uint8), list(objects)
    assert store.register_buffer(address(back), back.nbytes) == 0
    offsets = [[[10 * at] for at in range(64)]], [[[5000 + at] for at in range(64)]]
    results = store.get_into_ranges([address(back)], [keys], *offsets, [[[10]] * 64])
    assert results == [[[10]] * 64]
    assert [row.tobytes() for row in back] == [
        it[5000 + at :][:10] for at, it in enumerate(objects.values())
    ]
    holder.close()


def test_device_memory_is_filled_from_the_disk(
    master, start_service, join, start_device_peer, vendor
):
    start_service(DiskNode, master)
    objects = values(128)
    put_all(join(master), objects)
    peer = start_device_peer(vendor)
    pools.join(peer, master)
    starts, size = [peer.device + at * 64 * KIB for at in range(128)], 64 * KIB
    assert (
        peer.eval(f"store.batch_get_into({list(objects)}, {starts}, [{size}] * 128)")
        == [size] * 128
    )
    assert peer.get(peer.device, 128 * size).tobytes() == b"".join(objects.values())


def test_lookup_starts_the_prefetch(master, start_service, join):
    start_service(DiskNode, master)
    store, objects = join(master), values(256)
    put_all(store, objects)
    wait_until_written(master)
    assert all(store.exists_many(list(objects)))
    # A quarter of the memory is kept for loads.
    eventually(lambda: figure(master, "disk_loaded_bytes_total") == MIB)


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_objects_return_with_a_restart_of_the_whole_cluster(start_service, join, ending):
    master = start_service(Master)
    node, store, objects = start_service(DiskNode, master), join(master), values(300)
    put_all(store, objects)
    if ending == "kill":
        wait_until_written(master)
    for process in node.process, master.process:
        getattr(process, ending)()
        process.wait()
    master.start()
    start_service(DiskNode, master, disk=node.disk)
    assert store.get_many(list(objects)) == list(objects.values())
    assert figure(master, "disk_damaged_replicas_total") == 0


def test_close_writes_out_what_is_only_in_memory(master, join, tmp_path):
    objects = values(500, 16 * KIB)
    for count in 1, 500:
        with kvferry.Store(master.address, segment="32MB", disk=tmp_path) as holder:
            put_all(holder, dict(list(objects.items())[:count]))
        assert figure(master, "key_count") == 0
    assert figure(master, 'lost_objects_total{cause="offline"}') == 501
    assert join(master, "1MB", disk=tmp_path).get_many(list(objects)) == list(objects.values())


@pytest.mark.parametrize("restarts_master", [False, True])
def test_what_was_removed_or_replaced_meanwhile_stays_so(
    start_service, join, start_store, restarts_master
):
    master = start_service(Master)
    node, store, objects = start_service(DiskNode, master), join(master), values(30)
    put_all(store, objects)
    wait_until_written(master)
    assert store.remove("key0")
    node.kill()
    start_service(Node, master)
    eventually(lambda: figure(master, "key_count") == 0)
    store.remove("key1")
    store.put("key2", b"newer", replace=True)
    store.remove("key2")
    store.put("key3", b"newer", replace=True)
    start_store(master).remove_by_regex("^key2.$")
    if restarts_master:
        master.kill()
        master.start()
    start_service(DiskNode, master, disk=node.disk)
    assert store.get("key3") == b"newer"
    del objects["key3"]
    assert readable(store, objects) == {f"key{number}" for number in range(4, 20)}


def test_full_disk_evicts_the_oldest_and_keeps_pins_and_what_is_used(master, start_service, join):
    node, store = start_service(DiskNode, master, "--disk_size=16MB"), join(master)
    hard, soft, used = (values(80, 16 * KIB, prefix) for prefix in ("hard", "soft!", "used!!"))
    put_all(store, hard, pin="hard")
    put_all(store, soft, pin="soft")
    put_all(store, used)
    rounds = [values(64, prefix=f"round{number}-") for number in range(24)]
    for objects in rounds:
        put_all(store, objects)
        assert store.get_many(list(used)) == list(used.values())
    kept = hard | soft | used | rounds[-1]
    wait_until_written(master)
    node.kill()
    node.start()
    assert readable(store, kept) == set(kept) and len(readable(store, rounds[0])) < 8
    assert node.file("data").stat().st_size <= 16 * MIB + 4 * KIB
    assert figure(master, "allocated_file_size_bytes") > 12 * MIB
    assert (
        figure(master, "disk_relocated_bytes_total")
        < figure(master, "disk_written_bytes_total") / 2
    )


def test_hard_pins_fill_disk_and_memory_and_are_then_refused(master, start_service, join):
    start_service(DiskNode, master, "--disk_size=8MB")
    store, objects = join(master), values(256)
    results = store.put_many(list(objects), list(objects.values()), pin="hard")
    stored = [key for key, is_stored in zip(objects, results, strict=True) if is_stored]
    assert 160 < len(stored) <= 176 and figure(master, "key_count") == len(stored)
    assert readable(store, objects) == set(stored)


def test_readers_writers_and_removers_share_a_small_pool(master, start_service, join):
    start_service(DiskNode, master, "--disk_size=64MB")
    store = join(master)

    def work(number):
        objects = values(60, 50_000 + number, "thread" + "!" * number)
        for _ in range(5):
            put_all(store, objects, replace=True)
            assert store.get_many(list(objects)) == list(objects.values())
        return all(store.remove(key) for key in objects)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))
    eventually(
        lambda: (
            figure(master, "allocated_bytes") == figure(master, "allocated_file_size_bytes") == 0
        )
    )


def test_lost_replicas_are_rebuilt_from_a_disk(master, start_service, join):
    first, second = (start_service(DiskNode, master) for _ in range(2))
    store, objects = join(master), values(128)
    put_all(store, objects, replicas=2)
    wait_until_written(master)
    start_service(DiskNode, master)
    first.kill()
    eventually(lambda: figure(master, "rebuilt_replicas_total") >= 128, pause=0.05)
    eventually(lambda: figure(master, "under_replicated_keys") == 0)
    second.kill()
    assert store.get_many(list(objects)) == list(objects.values())


def test_operators_drain_moves_the_disks_objects_too(master, start_service, join):
    node, store, objects = start_service(DiskNode, master), join(master), values(160)
    put_all(store, objects, pin="hard")
    start_service(Node, master)
    with ThreadPoolExecutor(1) as thread:
        draining = thread.submit(run, "drain", node.address, "--master", master.address)
        # Reads bring objects back into the memory that is being drained.
        assert readable(store, objects) == set(objects)
        done = draining.result()
    assert done.returncode == 0, done
    node.kill()
    assert store.get_many(list(objects)) == list(objects.values())


def test_daily_writes_are_bounded_across_restarts(master, start_service, join, capfd):
    node, store = start_service(DiskNode, master, "--disk_daily_writes=6MB"), join(master)
    for prefix in "first", "second":
        put_all(store, values(64, prefix=prefix))
        for key, value in values(100, prefix=f"{prefix}-more").items():
            store.put(key, value)
        node.process.terminate()
        node.process.wait()
        node.start()
    assert 2 * MIB < figure(master, "disk_written_bytes_total") <= 6 * MIB
    assert figure(master, "disk_dropped_objects_total") > 0
    assert "of writes for today" in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["disk", "ramfs"])
def test_files_are_private_and_stay_out_of_the_page_cache(master, join, tmp_path, kind):
    """ramfs refuses direct I/O, and is nothing but page cache."""
    objects = values(256)

    def check(folder):
        with kvferry.Store(master.address, segment="4MB", disk=folder, disk_size="64MB") as store:
            put_all(store, objects)
            assert store.get_many(list(objects)) == list(objects.values())
        modes = {it.name: stat.S_IMODE(it.stat().st_mode) for it in [folder, *folder.iterdir()]}
        assert modes == {"new": 0o700, "kvferry-0.data": 0o600, "kvferry-0.index": 0o600}

    if kind == "ramfs":
        with mounted(tmp_path / "ramfs", "ramfs") as path:
            assert "no direct I/O" in run("doctor", "--disk", path).stdout
            check(path / "new")
    else:
        check(tmp_path / "new")
        assert cached_bytes(tmp_path / "new" / "kvferry-0.data") < MIB


def test_mooncakes_variables_and_flags_give_a_disk(master, start_service, monkeypatch, tmp_path):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_FILE_STORAGE_PATH", f" {tmp_path} ")
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(64 * MIB))
    monkeypatch.setenv("MOONCAKE_OFFLOAD_BUCKET_MAX_TOTAL_SIZE", "0")
    start_service(Node, master, "--enable_offload=true")
    store = MooncakeDistributedStore()
    names = "local_hostname", "metadata_server", "global_segment_size", "local_buffer_size"
    settings = dict(zip(names, pools.setup_arguments(master, MIB), strict=False))
    assert (
        store.setup(settings | {"master_server_addr": master.address, "enable_ssd_offload": "true"})
        == 0
    )
    assert figure(master, "total_file_capacity_bytes") == 128 * MIB
    assert sorted(os.listdir(tmp_path))[::2] == ["kvferry-0.data", "kvferry-1.data"]
    store.close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"disk": __file__}, "cannot keep objects in"),
        ({"disk": "disk", "disk_size": 100}, "below 1 MiB"),
        ({"disk": "disk", "segment": 0}, "needs a segment"),
        ({"disk_size": "1GB"}, "need the folder"),
    ],
)
def test_bad_setting_is_named(master, options, cause):
    with pytest.raises(kvferry.InvalidInputError, match=cause):
        kvferry.Store(master.address, **options)


def test_status_and_doctor_show_the_disk(master, start_service, join):
    node = start_service(DiskNode, master, "--disk_size=64MB")
    put_all(join(master), values(16))
    wait_until_written(master)
    pool = json.loads(run("status", "--master", master.address, "--json").stdout)
    assert (pool["disk_used_bytes"], pool["disks"]["written_objects"]) == (MIB, 16)
    assert (
        "its disk               1.00 MiB of 64.00 MiB"
        in run("status", "--master", master.address).stdout
    )
    eventually(lambda: "lists 16 objects" in run("doctor", "--disk", node.disk).stdout)
    assert "disks have 1.00 MiB" in run("doctor", "--master", master.address).stdout
    assert sorted(os.listdir(node.disk)) == ["kvferry-0.data", "kvferry-0.index"]
    assert run("doctor", "--disk", __file__).returncode == 1


@pytest.mark.parametrize("release", sorted(it.name for it in STORED.iterdir() if it.is_dir()))
def test_folder_of_a_release_opens_whole(start_service, join, tmp_path, release):
    shutil.copytree(STORED / release, tmp_path / "copy")
    master = start_service(Master, "--state_dir", tmp_path / "copy" / "state")
    start_service(DiskNode, master, disk=tmp_path / "copy" / "disk")
    store, expected = join(master), json.loads((STORED / release / "expected.json").read_text())
    for key, (text, count) in expected["values"].items():
        assert store.get(key) == text.encode() * count
    assert store.get_many(expected["removed"]) == [None] * len(expected["removed"])
    assert figure(master, "key_count") == len(expected["values"])
    assert figure(master, "disk_damaged_replicas_total") == 0
