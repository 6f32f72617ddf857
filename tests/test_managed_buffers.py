"""What peers, forked children and memory limits make of the memory that an engine allocates."""

import os
import re
import signal

import numpy as np
import pytest

import kvferry
import pools
from peers import KIB, MIB, eventually, noise, on_each_path

SIZES = [100, 8 * KIB, 3 * MIB + 1, 257 * MIB]


def allocate(peer, nbytes):
    return peer.call("allocate_managed_buffer", nbytes)


def store_setup(master, segment_size):
    """Code for a peer, whose result is that of `setup`."""
    return f"""
        from mooncake.store import MooncakeDistributedStore
        store = MooncakeDistributedStore()
        result = store.setup(*{pools.setup_arguments(master, segment_size)!r})
    """


@on_each_path
@pytest.mark.parametrize("nbytes", SIZES)
def test_only_a_live_buffer_is_reachable(engine, peer, nbytes):
    first, second = sorted(allocate(peer, nbytes) for _ in range(2))
    engine.write(peer.name, b"secret", second)
    engine.write(peer.name, b"x", first + nbytes - 1)
    # A buffer with a mapping of its own may end just where the peer's other region starts.
    beyond = [(second + nbytes, 1)] if second + nbytes != peer.base else []
    for start, length in (first + nbytes - 1, 2), (first, second - first + 1), *beyond:
        with pytest.raises(kvferry.RefusedError):
            engine.write(peer.name, bytes(length), start)
    back = bytearray(6)
    engine.read(peer.name, back, second)
    assert back == b"secret"

    assert peer.call("free_managed_buffer", second, nbytes) == 0
    with pytest.raises(kvferry.RefusedError):
        engine.read(peer.name, back, second)
    engine.read(peer.name, back, allocate(peer, nbytes))
    assert back == bytes(6)


def test_mooncake_reaches_only_a_live_buffer(engine, start_peer, mooncake_python):
    peer, buffer = start_peer(mooncake_python), engine.allocate(KIB)
    start, buffer[:] = kvferry.address_of(buffer), noise(KIB).data
    assert peer.call("transfer_sync_read", engine.name, peer.base, start, KIB) == 0
    assert np.array_equal(peer.memory[:KIB], buffer)
    assert peer.call("transfer_sync_read", engine.name, peer.base, start + KIB, KIB) != 0


@on_each_path
def test_reading_what_was_never_allocated_takes_no_memory(engine, peer):
    start, before, back = allocate(peer, 1), peer.resident_bytes(), bytearray(64 * MIB)
    for offset in range(MIB, 1024 * MIB, len(back)):
        with pytest.raises(kvferry.RefusedError):
            engine.read(peer.name, back, start + offset)
    assert peer.resident_bytes() < before + 8 * MIB


@on_each_path
@pytest.mark.parametrize("nbytes", [64 * KIB, 64 * MIB])
def test_freed_buffers_give_their_memory_back(engine, peer, nbytes):
    before, count = peer.resident_bytes(), 512 * MIB // nbytes
    starts = peer.eval(f"[engine.allocate_managed_buffer({nbytes}) for _ in range({count})]")
    engine.write(peer.name, noise(nbytes), starts[-1])
    assert peer.resident_bytes() > before + 500 * MIB
    assert not peer.eval(f"any(engine.free_managed_buffer(it, {nbytes}) for it in {starts})")
    assert peer.resident_bytes() < before + 16 * MIB


def test_freed_memory_is_not_merely_unmapped(engine, start_limited_peer):
    cgroup, peer = start_limited_peer(1024 * MIB)
    for nbytes in 200 * MIB, 300 * MIB:
        start = allocate(peer, nbytes)
        assert engine.write(peer.name, bytes(nbytes), start) == "shared-memory"
        assert cgroup.shared_bytes() >= nbytes - MIB
        assert peer.call("free_managed_buffer", start, nbytes) == 0
        eventually(lambda: cgroup.shared_bytes() < 4 * MIB)


@on_each_path
@pytest.mark.parametrize("nbytes", [100, 257 * MIB])
def test_forked_child_changes_and_frees_only_its_own_copy(peer, nbytes):
    start = allocate(peer, nbytes)
    status, kept = peer.run(f"""
        engine.write_bytes_to_buffer({start}, b"parent", 6)
        if (child := os.fork()) == 0:
            inherited = ctypes.string_at({start}, 6)
            ctypes.memmove({start}, b"child!", 6)
            seen = inherited, ctypes.string_at({start}, 6)
            engine.free_managed_buffer({start}, {nbytes})
            del engine
            os._exit(seen != (b"parent", b"child!"))
        result = os.waitpid(child, 0)[1], ctypes.string_at({start}, 6).decode()
    """)
    assert (status, kept) == (0, "parent")


def test_forked_worker_keeps_none_of_a_dead_holders_segment(master, start_limited_peer):
    cgroup, holder = start_limited_peer(1024 * MIB)
    assert holder.run(store_setup(master, 256 * MIB)) == 0
    worker = holder.run("import time\nif (result := os.fork()) == 0: time.sleep(60); os._exit(0)")
    try:
        assert cgroup.shared_bytes() >= 255 * MIB
        holder.kill()
        eventually(lambda: cgroup.shared_bytes() < 4 * MIB)
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.parametrize("nbytes", [256 * MIB, 512 * MIB])
def test_writer_is_not_charged_for_the_targets_pages(engine, start_limited_peer, nbytes):
    (_, writer), buffer = start_limited_peer(200 * MIB), np.asarray(engine.allocate(nbytes))
    writer.memory[:] = 7
    writes = f"engine.transfer_sync_write({engine.name!r}, base, it, {MIB})"
    start = kvferry.address_of(buffer)
    assert not writer.eval(f"any({writes} for it in range({start}, {start + nbytes}, {MIB}))")
    assert (buffer == 7).all()


@pytest.mark.parametrize("segment_size", [400 * MIB, 1024 * MIB])
def test_segment_beyond_the_limit_is_refused_and_the_size_named_fits(
    master, start_limited_peer, segment_size, capfd
):
    _, holder = start_limited_peer(400 * MIB)
    assert holder.run(store_setup(master, segment_size)) != 0
    advice = re.search(r"limit of 400 MiB .* ask for less than (\d+) MiB", capfd.readouterr().err)
    assert int(advice[1]) > 320
    assert holder.run(store_setup(master, (int(advice[1]) - 8) * MIB)) == 0


def test_ranks_that_start_together_are_not_killed(master, start_limited_peer):
    _, *ranks = start_limited_peer(600 * MIB, 3)
    for rank in ranks:
        rank.start(store_setup(master, 350 * MIB))
    assert [rank.result() for rank in ranks].count(0) <= 1


def test_file_cache_does_not_count_against_a_buffer(start_limited_peer, tmp_path):
    _, peer = start_limited_peer(300 * MIB)
    peer.run(f"""
        with open({str(tmp_path / "weights")!r}, "wb") as file:
            file.writelines(bytes({MIB}) for _ in range(250))
            os.fsync(file)
    """)
    assert allocate(peer, 200 * MIB) != 0
    assert allocate(peer, 200 * MIB) == 0


def test_many_short_buffers_meet_the_limit_too(start_limited_peer):
    _, peer = start_limited_peer(200 * MIB)
    starts = peer.eval(f"[engine.allocate_managed_buffer({128 * KIB}) for _ in range(1800)]")
    assert all(starts[:1000]) and not any(starts[-100:])


def test_locked_memory_is_refused_and_given_back_as_any_other(start_limited_peer):
    cgroup, peer = start_limited_peer(300 * MIB)
    peer.run("future, on_fault = 2, 4; assert ctypes.CDLL(None).mlockall(future | on_fault) == 0")
    assert allocate(peer, 1024 * MIB) == 0
    assert peer.call("free_managed_buffer", allocate(peer, 100 * MIB), 100 * MIB) == 0
    eventually(lambda: cgroup.shared_bytes() < 4 * MIB)
