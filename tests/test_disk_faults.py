"""The disk tier, on a disk that is damaged, full, failing, slow or shared."""

import os
import resource
import subprocess
import threading
import time

import pytest

import kvferry
from disks import DiskNode, figure, mounted, put_all, readable, values, wait_until_written
from peers import KIB, MIB, eventually
from pools import Master

# With keys of this length, each entry of the index takes 128 bytes.
OBJECTS = values(128, prefix="k" * 30)
FIRST = next(iter(OBJECTS))


@pytest.fixture
def stopped(master, start_service, join):
    """A node that has been stopped with `OBJECTS` on its disk."""
    node = start_service(DiskNode, master, "--disk_size=16MB")
    put_all(join(master), OBJECTS)
    node.process.terminate()
    node.process.wait()
    return node


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def contents(folder):
    return {it.name: it.read_bytes() for it in folder.iterdir()}


@pytest.mark.parametrize(
    ("damage", "lost_count"),
    [
        (lambda it: overwrite(it.file("data"), MIB + 9000, b"\0"), 1),
        (lambda it: overwrite(it.file("data"), 4 * KIB + 128 * KIB, bytes(192 * KIB)), 3),
        (lambda it: os.truncate(it.file("data"), 4 * KIB + 6 * MIB + 100), 32),
        (lambda it: overwrite(it.file("index"), 4 * KIB + 64 * 20 + 30, b"\xaa\x55"), 1),
        (lambda it: overwrite(it.file("index"), 4 * KIB + 512, bytes(512)), 4),
        (lambda it: os.truncate(it.file("index"), 4 * KIB + 128 * 100 + 7), 28),
        (lambda it: it.file("index").unlink(), 128),
        (lambda it: overwrite(it.file("index"), 0, b"\xff" * 4 * KIB), 0),
        (lambda it: overwrite(it.file("data"), 7, b"\xff"), 0),
    ],
)
def test_damage_costs_only_what_it_touches_and_is_counted(
    master, stopped, join, damage, lost_count
):
    damage(stopped)
    store = join(master)
    for _ in range(2):
        stopped.start()
        assert len(readable(store, OBJECTS)) == len(OBJECTS) - lost_count
        eventually(lambda: figure(master, "disk_damaged_replicas_total") == lost_count)
        assert figure(master, "key_count") == len(OBJECTS) - lost_count
        stopped.process.terminate()
        stopped.process.wait()


def test_damaged_replica_is_read_from_another_holder(master, start_service, join):
    nodes, store = [start_service(DiskNode, master) for _ in range(2)], join(master)
    put_all(store, OBJECTS, replicas=2, prefer=[it.address for it in nodes])
    wait_until_written(master)
    for number, node in enumerate(nodes):
        overwrite(node.file("data"), 4 * KIB + number * MIB, bytes(MIB))
    assert store.get_many(list(OBJECTS)) == list(OBJECTS.values())
    assert figure(master, "disk_damaged_replicas_total") > 0


def test_kills_in_the_middle_of_writing_give_no_wrong_value(master, start_service, join):
    node, store, objects = start_service(DiskNode, master, "--disk_size=32MB"), join(master), {}
    for round in range(5):
        killer = threading.Timer(0.02 + 0.03 * round, node.kill)
        killer.start()
        while killer.is_alive():
            batch = values(20, 30_000 + len(objects), f"{len(objects)}-")
            objects |= batch
            try:
                store.put_many(list(batch), list(batch.values()))
            except kvferry.Error:
                break
        killer.join()
        node.start()
        found = readable(store, objects)
        assert len(found) == figure(master, "key_count")
    assert found and figure(master, "disk_damaged_replicas_total") == 0


def test_newer_format_is_refused_untouched(master, stopped):
    for extension in "data", "index":
        overwrite(stopped.file(extension), 7, b"\x02")
    before = contents(stopped.disk)
    with pytest.raises(kvferry.InvalidInputError, match="format 2, from a later release"):
        kvferry.Store(master.address, disk=stopped.disk)
    assert contents(stopped.disk) == before


def test_two_holders_share_a_folder_and_leave_other_files(master, start_service, join, tmp_path):
    others = {"notes.txt": b"mine", "kvferry-0.data": b"also mine", "kvferry-07.index": b""}
    for name, data in others.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "kvferry-1.index").symlink_to(tmp_path / "notes.txt")
    nodes, store = (
        [start_service(DiskNode, master, "--disk_size=16MB", disk=tmp_path) for _ in range(2)],
        join(master),
    )
    put_all(store, OBJECTS)
    wait_until_written(master)
    for node in nodes:
        node.kill()
    for node in reversed(nodes):
        node.start()
    assert readable(store, OBJECTS) == set(OBJECTS)
    assert others.items() <= contents(tmp_path).items() and len(contents(tmp_path)) == 8


def test_folder_of_another_pool_is_not_mixed_in(master, stopped, start_service, join, capfd):
    before, other = contents(stopped.disk), start_service(Master)
    with kvferry.Store(other.address, segment="4MB", disk=stopped.disk, disk_size="8MB") as store:
        assert not readable(store, OBJECTS) and store.put(FIRST, b"the other pool's")
    assert before.items() <= contents(stopped.disk).items()
    assert f'pool at "{master.address}"' in capfd.readouterr().err
    stopped.start()
    assert readable(join(master), OBJECTS) == set(OBJECTS)


def test_master_that_lost_its_state_gets_the_files_back_empty(master, stopped, join, tmp_path):
    master.kill()
    master.flags = "--state_dir", tmp_path
    master.start()
    stopped.start()
    assert not readable(join(master), OBJECTS) and len(contents(stopped.disk)) == 2
    assert figure(master, 'lost_objects_total{cause="unverified"}') == len(OBJECTS)


def test_pools_without_state_leave_no_files_behind_for_good(tmp_path):
    for _ in range(3):
        with kvferry.Store(segment="4MB", disk=tmp_path, disk_size="16MB") as store:
            assert store.get(FIRST) is None
            put_all(store, OBJECTS)
    assert len(os.listdir(tmp_path)) == 2


def test_forked_child_does_not_keep_the_files_locked(master, start_peer, join, tmp_path):
    peer = start_peer()
    child = peer.run(f"""
        import kvferry, os, time
        store = kvferry.Store({master.address!r}, segment="4MB", disk={str(tmp_path)!r})
        store.put("key", b"value")
        if not (result := os.fork()):
            time.sleep(30)
            os._exit(0)
    """)
    try:
        wait_until_written(master)
        peer.kill()
        assert join(master, "4MB", disk=tmp_path).get("key") == b"value"
    finally:
        os.kill(child, 9)


def test_file_system_that_fills_up_leaves_the_holder_serving(
    master, start_service, join, tmp_path, capfd
):
    with mounted(tmp_path / "small", "tmpfs", "-o", "size=256m") as path:
        node, store = start_service(DiskNode, master, "--disk_size=200MB", disk=path), join(master)
        put_all(store, OBJECTS)
        wait_until_written(master)
        subprocess.run(["dd", "if=/dev/zero", f"of={path}/other", "bs=1M", "count=183"], check=True)
        for number in range(30):
            latest = values(4, MIB // 2 + number, f"round{number}-") | values(
                4, MIB // 2, f"more{number}-"
            )
            put_all(store, latest)
            assert readable(store, latest) == set(latest)
        assert "cannot grow beyond" in capfd.readouterr().err
        assert figure(master, "evicted_key_count") > 0
        node.kill()

        subprocess.run(["dd", "if=/dev/zero", f"of={path}/rest", "bs=64K"], check=False)
        with kvferry.Store(master.address, segment="1MB", disk=path / "second") as second:
            assert (
                second.put("key", b"value") and "objects stay in memory" in capfd.readouterr().err
            )


def test_failing_disk_leaves_the_holder_serving_and_is_used_again(master, start_service, join):
    node, store = start_service(DiskNode, master), join(master)
    put_all(store, OBJECTS)
    wait_until_written(master)
    unlimited = resource.RLIM_INFINITY
    # Each of its writes to a file now fails.
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (0, unlimited))
    later = values(200, prefix="later")
    for key, value in later.items():
        assert store.put(key, value) and store.get(key) == value
    assert figure(master, "disk_dropped_objects_total") > 0
    store.remove(FIRST)

    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    before = figure(master, "disk_written_objects_total")
    eventually(lambda: figure(master, "disk_written_objects_total") > before, pause=0.05)
    wait_until_written(master)
    node.kill()
    node.start()
    assert readable(store, OBJECTS) == set(OBJECTS) - {FIRST} and store.get("later199")


def test_put_and_close_wait_a_bounded_time_for_a_disk_that_hangs(
    master, start_service, join, tmp_path
):
    image, path = tmp_path / "image", tmp_path / "frozen"
    path.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, "128M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, path], check=True)
    try:
        node, store = start_service(DiskNode, master, disk=path), join(master)
        own = kvferry.Store(start_service(Master).address, segment="1MB", disk=path / "own")
        subprocess.run(["fsfreeze", "--freeze", path], check=True)
        for number in range(4):
            # Each of these keeps one of its writers waiting.
            own.put(str(number), b"value")
            time.sleep(0.1)
        began = time.monotonic()
        for key, value in OBJECTS.items():
            assert store.put(key, value)
        # Memory is full after 48 of them. Without the bound, the next would wait for ever.
        assert time.monotonic() - began < 20
        assert figure(master, "disk_dropped_objects_total") == 64
        own.close()
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", path], check=False)
        subprocess.run(["umount", "--lazy", path], check=True)
    eventually(lambda: figure(master, "disk_written_objects_total") >= 64, pause=0.05)
    wait_until_written(master)
    node.kill()


def test_smaller_size_keeps_all_that_lies_within_it(master, stopped, join):
    # That ends in the middle of a zone.
    stopped.flags = *stopped.flags, f"--disk_size={8 * MIB - 64 * KIB}"
    stopped.start()
    assert len(readable(join(master), OBJECTS)) == len(OBJECTS) - 1
