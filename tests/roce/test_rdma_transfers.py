"""Transfers between kvferry engines on sound links."""

import json
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from links import OURS, THEIRS, await_traffic, carried, nics, once_connected, use_every_rail

import kvferry
from mooncake.engine import TransferEngine
from peers import HOST, KIB, MIB, address, noise, scatter
from wire import descriptor_of


@pytest.mark.parametrize(("size", "count"), [(1152, 1000), (4 * MIB, 1)])
def test_blocks_go_both_ways_on_both_rails(engine, memory, peer, size, count):
    here, here_bytes = scatter(len(memory), size, count, 1)
    there, there_bytes = scatter(len(memory), size, count, 2)
    blocks = [(int(a), int(b), size) for a, b in zip(here, there, strict=True)]
    use_every_rail(engine, memory, peer)
    memory[:], peer.memory[:] = noise(len(memory), size), 0
    written = memory[here_bytes]
    with carried(size * count, OURS, each=size * count // 16):
        assert engine.write(peer.name, memory, peer.base, blocks) == "rdma"
    assert np.array_equal(peer.memory[there_bytes], written)
    memory[:] = 0
    with carried(size * count, THEIRS, each=size * count // 16):
        assert engine.read(peer.name, memory, peer.base, blocks) == "rdma"
    assert np.array_equal(memory[here_bytes], written)
    assert np.count_nonzero(memory) == np.count_nonzero(peer.memory) == size * count


def test_unregistered_local_memory_is_named(engine, memory, peer):
    with pytest.raises(kvferry.InvalidInputError, match="local buffer to be registered"):
        engine.write(peer.name, noise(KIB), peer.base)
    assert engine.write(peer.name, memory[:KIB], peer.base) == "rdma"


def test_peers_regions_come_go_and_return(engine, memory, start_engine):
    target = start_engine(HOST, protocol="rdma", devices=nics(THEIRS))
    memory[:KIB], theirs = noise(KIB), np.zeros(2 * KIB, np.uint8)

    def assert_refused(offset=0):
        theirs[:] = 0
        with pytest.raises(kvferry.RefusedError):
            engine.write(target.name, memory[:KIB], address(theirs) + offset)
        assert not theirs.any()

    assert_refused()
    # The second time, the initiator still has the first key.
    for _ in range(2):
        with target.register(theirs), carried(KIB, OURS):
            assert_refused(offset=KIB + 1)
            assert engine.write(target.name, memory[:KIB], address(theirs)) == "rdma"
            assert np.array_equal(theirs[:KIB], memory[:KIB])
    assert_refused()


def test_unregistering_cuts_off_a_writer(engine, memory, start_engine):
    target = start_engine(HOST, protocol="rdma", devices=nics(THEIRS))
    memory[:], theirs = 7, np.zeros_like(memory)
    with target.register(theirs):
        begun = await_traffic(OURS, MIB)
        transfer = engine.start_write(target.name, memory, address(theirs), [(0, 0, MIB)] * 999)
        begun()
    theirs[:] = 0
    with pytest.raises(kvferry.RefusedError):
        transfer.wait()
    assert not theirs.any()


def test_timed_out_read_leaves_the_buffer_alone(start_rdma, memory, peer):
    engine, peer.memory[:] = start_rdma(timeout=6), 7

    def read_a_little():
        return engine.read(peer.name, memory[:KIB], peer.base)

    once_connected(read_a_little)
    with carried(MIB, THEIRS), pytest.raises(kvferry.TimedOutError):
        engine.read(peer.name, memory, peer.base, [(0, 0, len(memory))] * 60)
    memory[:] = 0
    time.sleep(0.5)
    assert not memory.any()
    assert once_connected(read_a_little) == "rdma" and memory[:KIB].all()


def test_fork_in_mid_transfer_leaves_the_parent_its_rails(engine, memory, peer, capfd):
    children = []
    engine.read(peer.name, memory[:KIB], peer.base)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: children.append(os.fork()))
    begun = await_traffic(THEIRS, MIB)
    threading.Thread(target=lambda: begun() and os.kill(os.getpid(), signal.SIGUSR1)).start()
    try:
        path = engine.read(peer.name, memory, peer.base, [(0, 0, len(memory))] * 4)
    finally:
        if children == [0]:
            os._exit(0)
        signal.signal(signal.SIGUSR1, earlier)
    assert os.waitpid(children[0], 0)[1] == 0
    assert path == "rdma" and "lost the rail" not in capfd.readouterr().err


def test_idle_engine_does_not_poll(engine, memory, peer):
    assert engine.write(peer.name, memory[:KIB], peer.base) == "rdma"
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.1


def test_region_above_the_limit_is_split(start_rdma, start_engine, memory, monkeypatch):
    monkeypatch.setenv("MC_MAX_MR_SIZE", "1 MiB")
    engine, target = start_rdma(), start_engine(HOST, protocol="rdma", devices=nics(THEIRS))
    memory[:], theirs = noise(len(memory)), np.zeros(3 * MIB, np.uint8)
    target.register(theirs)
    with carried(2 * MIB, OURS):
        engine.write(target.name, memory[77 : 2 * MIB + 77], address(theirs) + 5)
    assert np.array_equal(theirs[5 : 2 * MIB + 5], memory[77 : 2 * MIB + 77])


def test_memlock_limit_is_named(engine):
    before, buffer = resource.getrlimit(resource.RLIMIT_MEMLOCK), np.zeros(MIB, np.uint8)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 * KIB, before[1]))
    # Root is exempt from the limit.
    os.seteuid(65534)
    try:
        with pytest.raises(kvferry.Error, match="memlock"):
            engine.register(buffer)
    finally:
        os.seteuid(0)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert engine.register(buffer).nbytes == MIB


def test_gid_is_the_routable_one_unless_another_is_set(start_rdma, monkeypatch, capfd):
    def gid_of(engine):
        return descriptor_of(int(engine.name.split(":")[1]))["devices"][0]["gid"]

    assert gid_of(start_rdma()).endswith("ff:ff:c0:00:02:01")
    monkeypatch.setenv("MC_GID_INDEX", "0")
    assert gid_of(start_rdma()).startswith("fe:80")
    monkeypatch.setenv("MC_GID_INDEX", "9")
    start_rdma()
    assert "no GID at MC_GID_INDEX" in capfd.readouterr().err


def test_topology_lists_the_nics_that_were_asked_for():
    matrix = json.loads(TransferEngine().get_local_topology(" rxe3, rxe1"))
    assert sorted(name for names in matrix["cpu:0"] for name in names) == ["rxe1", "rxe3"]


def test_freed_buffer_is_cleared_and_its_neighbour_stays_reachable(engine, memory, start_engine):
    target = start_engine(HOST, protocol="rdma", devices=nics(THEIRS))
    freed, kept = target.allocate(KIB), target.allocate(KIB)
    starts, freed[:], kept[:] = [*map(kvferry.address_of, (freed, kept))], b"f" * KIB, b"k" * KIB
    del freed
    assert len(descriptor_of(int(target.name.rpartition(":")[2]))["buffers"]) == 1
    for start, expected in zip(starts, b"\0k", strict=True):
        memory[:KIB] = 255
        assert engine.read(target.name, memory[:KIB], start) == "rdma"
        assert (memory[:KIB] == expected).all()
