"""Large inputs, many callers and the stated limits."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kvferry
import wire
from peers import (
    HOST,
    KIB,
    MIB,
    address,
    eventually,
    noise,
    on_each_path,
    over_tcp,
    run_python,
    scatter,
)
from services import Etcd


@on_each_path
def test_million_blocks_move_in_one_batch(compat, peer):
    size, count = 16, 1_000_000
    local, back = noise(size * count), np.zeros(size * count, np.uint8)
    there, there_bytes = scatter(len(peer.memory), size, count, seed=1)
    here, rest = np.arange(count) * size, (there + peer.base, [size] * count)
    assert compat.batch_transfer_sync_write(peer.name, here + address(local), *rest) == 0
    assert np.array_equal(peer.memory[there_bytes], local)
    assert compat.batch_transfer_sync_read(peer.name, here + address(back), *rest) == 0
    assert np.array_equal(back, local)


@on_each_path
def test_hundred_thousand_regions_are_all_reachable(engine, peer):
    count = 100_000
    peer.run(f"engine.unregister_memory(base); starts = list(range(base, base + 8 * {count}, 8))")
    assert peer.eval(f"engine.batch_register_memory(starts, [8] * {count})") == 0
    data = noise(8 * count)
    engine.write(peer.name, data, peer.base, [(at, at, 8) for at in range(0, len(data), 8)])
    assert np.array_equal(peer.memory[: len(data)], data)
    assert peer.eval("engine.batch_unregister_memory(starts)") == 0


@on_each_path
def test_many_callers_share_a_bounded_pool(engine, peer):
    descriptor_count, size, count = peer.descriptor_count(), 256 * KIB, 64
    data = noise(size * count).reshape(count, size)

    def there_and_back(index):
        back = np.empty(size, np.uint8)
        for turn in range(10):
            engine.write(peer.name, data[index - turn], peer.base + index * size)
            engine.start_read(peer.name, back, peer.base + index * size).wait()
            assert np.array_equal(back, data[index - turn])

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(there_and_back, range(count)))
    # 16 lanes. On one host, each has a socket and a ring's file.
    per_lane = 1 if engine.write(peer.name, b"x", peer.base) == "tcp" else 2
    assert peer.descriptor_count() <= descriptor_count + 16 * per_lane


@on_each_path
def test_idle_engine_never_wakes(engine, peer):
    engine.write(peer.name, noise(32 * MIB), peer.base)

    def time_on_cpu():
        tasks = Path(f"/proc/{peer.process.pid}/task").iterdir()
        return [(task / "stat").read_text().rpartition(")")[2].split()[11:13] for task in tasks]

    time.sleep(0.2)
    before = time_on_cpu()
    time.sleep(1)
    assert time_on_cpu() == before


def test_idle_engine_is_small():
    done = run_python(f"""
        def resident():
            # Without the pages of code, whose number depends on the profile of the build.
            fields = dict(line.split(":") for line in open("/proc/self/status"))
            return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) << 10

        import ctypes, dataclasses, json, threading, typing
        before = resident()
        from mooncake.engine import TransferEngine
        engine = TransferEngine()
        assert engine.initialize("{HOST}", "P2PHANDSHAKE", "tcp", "") == 0
        print(resident() - before)
    """)
    assert int(done.stdout) < 5 * MIB


def test_background_transfers_have_a_limit(engine, peer):
    peer.freeze()
    transfers = [engine.start_write(peer.name, b"x", peer.base) for _ in range(65_536)]
    with pytest.raises(kvferry.ExhaustedError, match="65536 transfers"):
        engine.start_write(peer.name, b"x", peer.base)
    own = engine.allocate(1)
    engine.start_read(engine.name, bytearray(1), kvferry.address_of(own)).wait()
    peer.thaw()
    for transfer in transfers:
        transfer.wait()
    written = [row.nbytes for row in engine.traffic() if row.direction == "write"]
    assert engine.stats().bytes_written == sum(written) == len(transfers)


def test_notifications_have_limits_and_none_is_lost(engine):
    with pytest.raises(ValueError, match="MC_HANDSHAKE_MAX_LENGTH"):
        engine.notify(engine.name, "", "x" * MIB)
    for _ in range(256):
        engine.notify(engine.name, "", "x" * (MIB // 2))
    with pytest.raises(kvferry.RefusedError, match="unread"):
        engine.notify(engine.name, "", "x")
    assert len(engine.notifications()) == 256
    engine.notify(engine.name, "", "x")


def test_running_out_of_descriptors_is_survived(engine, peer):
    peer.run("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))")
    # A port takes only half of them, so the process must use them up itself.
    peer.run("""
        import contextlib
        files = []
        with contextlib.suppress(OSError):
            for _ in range(40):
                files.append(open("/dev/null"))
    """)
    assert peer.call("send_probe", engine.name) == -1
    for connection in [wire.connect(peer.port) for _ in range(60)]:
        connection.close()
    peer.run("for file in files: file.close()")
    eventually(lambda: peer.descriptor_count() < 25)
    engine.write(peer.name, b"x", peer.base)
    assert peer.memory[0] == ord("x")


@over_tcp
def test_two_hundred_engines_use_bounded_threads_and_sockets(start_service, start_peer):
    count, fan_out, share = 200, 20, 25
    url = start_service(Etcd).url
    processes = [start_peer(env={"KVFERRY_TOKEN": "t"}) for _ in range(count // share)]

    def everywhere(code):
        for process in processes:
            process.start(code)
        return [process.result() for process in processes]

    def total_usage():
        return np.sum(
            [(each.thread_count(), each.descriptor_count()) for each in processes], axis=0
        )

    before = total_usage()
    for index, process in enumerate(processes):
        process.run(f"numbers = range({index * share}, {(index + 1) * share})")
    started = everywhere(f"""
        import kvferry, resource
        _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
        engines = {{each: kvferry.Engine(f"e{{each}}", metadata={url!r}) for each in numbers}}
        inboxes = {{each: bytearray({fan_out}) for each in numbers}}
        result = [engines[each].register(inboxes[each]).address for each in numbers]
    """)
    idle = total_usage()
    everywhere(f"""
        addresses, transfers = {np.ravel(started).tolist()}, []
        for each, source in engines.items():
            for step in range({fan_out}):
                to = (each + step + 1) % {count}
                place = addresses[to] + step
                transfers.append(source.start_write(f"e{{to}}", bytes([each]), place))
        for transfer in transfers:
            transfer.wait()
    """)
    inboxes = np.concatenate(everywhere("result = [list(each) for each in inboxes.values()]"))
    assert np.array_equal(inboxes, (np.arange(count)[:, None] - np.arange(fan_out) - 1) % count)

    threads, descriptors = (idle - before) / count
    assert threads <= 9 and descriptors <= 16
    # No thread, and one socket at each end. Control connections may still be closing.
    eventually(lambda: (total_usage() - idle).tolist() == [0, 2 * count * fan_out])


def test_lookups_go_on_while_all_keys_are_listed(master, join):
    store, count = join(master, "64MB"), 100_000
    keys = [f"{number:060}" for number in range(count)]
    for start in range(0, count, 50_000):
        store.put_many(keys[start : start + 50_000], [b"x"] * 50_000)
    with ThreadPoolExecutor() as threads:
        listing, added = threads.submit(master.text, "/get_all_keys"), []
        while not listing.done():
            added.append(f"new-{len(added)}")
            store.put(added[-1], b"x")
            assert store.exists(added[-1])
    listed = listing.result().splitlines()
    assert sorted(it for it in listed if not it.startswith("new")) == keys
    # A listing at one moment would have the added keys up to some point, and none beyond it.
    numbers = sorted(int(it.removeprefix("new-")) for it in listed if it.startswith("new"))
    assert numbers != list(range(len(numbers)))
