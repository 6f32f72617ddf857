"""The promises of the copies that an initiator of the same host makes alone."""

import gc
import os
import signal
import time
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, address, assert_moves, build_library, eventually, noise
from services import Redis

LEN = 32 * MIB
MAP_UNLESS_TAKEN = 0x100000


def shared_files(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:kvferry" in line}


def freeze_in_mid_copy(engine, peer, verb="write"):
    """A region and its memory, such that `peer` is frozen while it copies them."""
    peer.memory[:] = 7
    for _ in range(50):
        region = engine.register(memory := np.zeros(LEN, np.uint8))
        before = engine.stats()
        transfer = f"engine.transfer_sync_{verb}({engine.name!r}, base, {region.address}, {LEN})"
        peer.start(f"result = any({transfer} for _ in range(10_000))")
        eventually(lambda before=before: engine.stats() != before)
        peer.freeze()
        try:
            region.unregister()
        except kvferry.TimedOutError as error:
            assert "in the middle of a copy" in str(error) and "keep the memory" in str(error)
            return region, memory
        # It froze between two copies, so this success must hold.
        memory[:] = 255
        peer.thaw()
        assert peer.result() and (memory == 255).all() and not (peer.memory == 255).any()
    pytest.fail("the peer never froze in a copy")


@pytest.mark.parametrize("verb", ["write", "read"])
def test_frozen_initiator_fails_unregister_until_it_thaws(impatient, peer, verb):
    other = impatient.register(noise(KIB))
    region, memory = freeze_in_mid_copy(impatient, peer, verb)
    other.unregister()
    with pytest.raises(TimeoutError, match=f"{region.address:#x}"):
        region.unregister()
    peer.thaw()
    assert peer.result(), "the peer never failed"
    region.unregister()
    impatient.register(memory)
    assert peer.call("transfer_sync_write", impatient.name, peer.base, address(memory), 8) == 0


def test_no_other_error_hides_a_frozen_initiator(impatient, peer):
    region, _ = freeze_in_mid_copy(impatient, peer)
    with pytest.raises(kvferry.TimedOutError):
        impatient._native.unregister([8, region.address])


def test_buffer_is_freed_without_waiting_for_a_frozen_initiator(engine, peer):
    for _ in range(5):
        buffer, before = engine.allocate(257 * MIB), engine.stats()
        one = engine.name, peer.base, kvferry.address_of(buffer), LEN
        peer.start(f"result = any(engine.transfer_sync_write(*{one}) for _ in range(10_000))")
        eventually(lambda before=before: engine.stats() != before)
        peer.freeze()
        started = time.monotonic()
        del buffer
        assert time.monotonic() - started < 10, "it took the timeout to free the buffer"
        peer.thaw()
        assert peer.result(), "the peer never failed"
    eventually(lambda: wire.descriptor_of(int(engine.name.rpartition(":")[2]))["buffers"] == [])


@pytest.mark.parametrize("local", [0, 8, (1 << 64) - 9])
def test_impossible_local_address_is_an_error(compat, peer, local):
    for there in peer.base, peer.call("allocate_managed_buffer", 8):
        for transfer in compat.transfer_sync_write, compat.transfer_sync_read:
            assert transfer(peer.name, local, there, 8) == -1


def test_killed_initiator_lets_go_although_its_child_lives(impatient, start_peer):
    peer, region = start_peer(), impatient.register(noise(LEN))
    assert peer.call("transfer_sync_read", impatient.name, peer.base, region.address, LEN) == 0
    child = peer.run("import time\nif (result := os.fork()) == 0: time.sleep(60); os._exit(0)")
    try:
        region, memory = freeze_in_mid_copy(impatient, peer)
        peer.kill()
        region.unregister()
        # Those who take over its hazard slots do not inherit what it held.
        region, heir = impatient.register(memory), start_peer()
        assert heir.call("transfer_sync_write", impatient.name, heir.base, region.address, 8) == 0
        heir.freeze()
        impatient.close()
    finally:
        os.kill(child, signal.SIGKILL)


def test_close_keeps_the_memory_that_a_frozen_initiator_may_write(peer, capfd):
    engine = kvferry.Engine(HOST, timeout=0.3)
    region, memory = freeze_in_mid_copy(engine, peer)
    with pytest.raises(kvferry.TimedOutError, match="close the engine"):
        engine.close()
    with pytest.raises(kvferry.TimedOutError):
        region.unregister()
    is_kept = weakref.ref(memory)
    del engine, region, memory
    gc.collect()
    assert is_kept() is not None and "keep the memory" in capfd.readouterr().err
    peer.thaw()
    assert peer.result(), "the peer never failed"


@pytest.mark.parametrize("is_managed", [False, True])
def test_close_cuts_off_a_busy_peer(engine, peer, is_managed):
    memory, peer.memory[:] = np.asarray(engine.allocate(LEN)) if is_managed else noise(LEN), 7
    if not is_managed:
        engine.register(memory)
    transfer = f"engine.transfer_sync_write({engine.name!r}, base, {address(memory)}, {LEN})"
    peer.start(f"result = any({transfer} for _ in range(10_000))")
    eventually(lambda: engine.stats().bytes_written_by_peers)
    engine.close()
    memory[:] = 255
    assert peer.result() and (memory == 255).all()


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "os.execlp('sleep', 'sleep', '60')"])
@pytest.mark.parametrize("is_managed", [False, True])
def test_dead_target_takes_no_copy(engine, peer, end, is_managed):
    there = peer.call("allocate_managed_buffer", LEN) if is_managed else peer.base
    data = noise(LEN)

    def keep_writing():
        for _ in range(10_000):
            engine.write(peer.name, data, there)

    engine.write(peer.name, data, there)
    peer.start(f"import time; time.sleep(0.1); {end}")
    with pytest.raises(kvferry.UnreachableError, match=peer.name):
        keep_writing()
    with pytest.raises(kvferry.UnreachableError):
        engine.read(peer.name, bytearray(1), there)


@pytest.fixture
def stalling(start_peer, tmp_path_factory):
    library = build_library(Path(__file__).with_name("stalls.c"), tmp_path_factory)
    return start_peer(env={"LD_PRELOAD": str(library)})


def test_stalled_write_spares_the_next_program_with_that_pid(stalling, peer):
    initiator, target = stalling, peer
    initiator.memory[:] = 7
    initiator.start(
        f"result = engine.transfer_sync_write({target.name!r}, base, {target.base}, 99)"
    )
    os.waitid(os.P_PID, initiator.process.pid, os.WSTOPPED)
    # Its successor has the same memory at the same address.
    successor = f"""if True:
        import ctypes, mmap, sys, time
        mmap_at = ctypes.CDLL(None).mmap
        mmap_at.argtypes = [ctypes.c_long] * 6
        mmap_at({target.base}, 4096, 3, mmap.MAP_SHARED | {MAP_UNLESS_TAKEN}, int(sys.argv[1]), 0)
        ctypes.memset({target.base + 99}, 1, 1)
        time.sleep(60)
    """
    target.start(f"os.execl(sys.executable, 'python', '-c', {successor!r}, str(memory_fd))")
    eventually(lambda: target.memory[99])
    initiator.thaw()
    assert initiator.result() == -1 and not target.memory[:99].any()


def test_refusal_keeps_the_connection(engine, peer):
    engine.write(peer.name, b"x", peer.base)
    peer.freeze()
    with pytest.raises(kvferry.RefusedError):
        engine.write(peer.name, b"x", 8)
    assert_moves(engine, peer)


def test_crash_leaves_no_file_and_no_memory(engine, peer):
    engine.write(peer.name, b"x", peer.call("allocate_managed_buffer", 1))
    theirs = shared_files(peer.process.pid)
    assert len(theirs) == 3 and theirs < shared_files()
    links = [os.readlink(each) for each in Path(f"/proc/{peer.process.pid}/fd").iterdir()]
    assert not [each for each in links if "kvferry" in each and not each.startswith("/memfd:")]
    peer.kill()
    eventually(lambda: not theirs & shared_files())


def test_freed_buffer_is_refused_and_its_successor_is_mapped_afresh(engine, peer):
    def resident():
        rollup = Path("/proc/self/smaps_rollup").read_text()
        return int(rollup.partition("Pss_Shmem:")[2].split()[0]) * KIB

    nbytes, before = 257 * MIB, resident()
    for mark in b"ab":
        managed = peer.call("allocate_managed_buffer", nbytes)
        assert engine.write(peer.name, bytes([mark]) * LEN, managed + 1) == "shared-memory"
        assert peer.eval(f"list(engine.read_bytes_from_buffer({managed}, 2))") == [0, mark]
        with pytest.raises(kvferry.RefusedError):
            engine.write(peer.name, b"xx", managed + nbytes - 1)
        engine.write(peer.name, bytes(LEN), managed)
        assert peer.call("free_managed_buffer", managed, nbytes) == 0
        assert resident() < before + LEN // 4
    with pytest.raises(kvferry.RefusedError):
        engine.write(peer.name, b"x", managed)


def test_bounds_follow_regions_as_they_come_and_go(engine, start_engine):
    target, memory, rng = start_engine(HOST), np.zeros(64, np.uint8), np.random.default_rng(0)
    regions = {}
    for _ in range(3000):
        start, end = sorted(rng.choice(65, 2, replace=False))
        if rng.random() < 0.5:
            for span in [span for span in regions if span[0] < end and start < span[1]]:
                regions.pop(span).unregister()
            regions[start, end] = target.register(memory[start:end])
            continue
        path = None
        with suppress(kvferry.RefusedError):
            path = engine.write(target.name, bytes(end - start), address(memory) + start)
        assert bool(path) == any(first <= start and end <= last for first, last in regions)


def test_cancelled_transfer_stops_at_once(engine, peer):
    peer.memory[:], local = 7, np.zeros(LEN, np.uint8)
    transfer = engine.start_read(peer.name, local, peer.base, [(0, 0, LEN)] * 100_000)
    eventually(lambda: local[-1])
    transfer.cancel()
    local[:] = 0
    with pytest.raises(kvferry.CancelledError):
        transfer.wait()
    assert_moves(engine, peer)
    assert transfer.path == "cross-memory" and not local.any()


ENDLESS = f"*[[each] * 100_000 for each in (base, there, {LEN})]"


@pytest.mark.parametrize("handler", ["raise KeyboardInterrupt", "os.fork() and stop()"])
def test_signal_handler_runs_during_a_long_copy(start_peer, handler):
    caller, target = start_peer(), start_peer()
    result = caller.run(f"""
        import signal
        there, parent = {target.base}, os.getpid()
        def stop():
            raise KeyboardInterrupt(os.wait()[1])
        def handle(*_):
            {handler}
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            code = engine.batch_transfer_sync_write({target.name!r}, {ENDLESS})
            os._exit(code != -1)
        except KeyboardInterrupt as interrupt:
            result = "interrupted", any(interrupt.args)
    """)
    assert result == ["interrupted", False]
    assert caller.call("transfer_sync_write", target.name, caller.base, target.base, LEN) == 0


def test_displaced_engine_takes_no_copy(start_service, start_engine):
    url = start_service(Redis).url
    engine, first = start_engine("prefill", metadata=url), start_engine("decode", metadata=url)
    first.register(memory := bytearray(3))
    assert engine.write("decode", b"old", kvferry.address_of(memory)) == "cross-memory"
    start_engine("decode", metadata=url)
    first.register(noise(KIB))
    with pytest.raises(kvferry.RefusedError):
        engine.write("decode", b"new", kvferry.address_of(memory))
    assert memory == b"old"


def test_frozen_engine_loses_its_name_to_a_successor(start_service, start_peer, start_engine):
    url = start_service(Redis).url
    engine, first = start_engine("prefill", metadata=url), start_peer(host="decode", metadata=url)
    assert_moves(engine, first)
    first.freeze()
    second = start_peer(host="decode", metadata=url)
    # The worst case: the successor has memory at the same address.
    second.run(f"""
        mmap_at = ctypes.CDLL(None).mmap
        mmap_at.argtypes = [ctypes.c_long] * 6
        mmap_at({first.base}, {KIB}, 3, mmap.MAP_SHARED | {MAP_UNLESS_TAKEN}, memory_fd, 0)
        engine.register_memory({first.base}, {KIB})
    """)
    deadline = time.monotonic() + 20
    while not second.memory[0]:
        assert time.monotonic() < deadline, "the frozen engine kept its name"
        engine.write("decode", b"x", first.base)
