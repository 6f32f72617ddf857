"""What holds whatever the peer does, between real processes."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, address, eventually, noise, on_each_path, over_tcp

LEN = 64 * MIB


def warm(engine, peer):
    """Leaves connections open, and gives the peer the time of a whole transfer."""
    engine.read(peer.name, np.empty(16 * MIB, np.uint8), peer.base)


@on_each_path
def test_success_means_that_the_last_byte_has_landed(engine, any_peer):
    for mark, nbytes in enumerate([1, 4 * KIB, MIB, LEN] * 3, 1):
        engine.write(any_peer.name, np.full(nbytes, mark, np.uint8), any_peer.base)
        assert any_peer.memory[nbytes - 1] == mark
        assert (any_peer.memory[:nbytes] == mark).all()


@over_tcp
def test_write_that_fits_the_socket_is_not_taken_for_landed(impatient, any_peer):
    warm(impatient, any_peer)
    any_peer.freeze()
    with pytest.raises(kvferry.TimedOutError, match=f"write to .{any_peer.name}.*KVFERRY_TIMEOUT"):
        impatient.write(any_peer.name, b"x", any_peer.base)


def time_out(transfer):
    with pytest.raises(TimeoutError):
        transfer.wait()


def cancel(transfer):
    time.sleep(0.1)
    transfer.cancel()
    with pytest.raises(kvferry.CancelledError):
        transfer.wait()


@pytest.mark.parametrize("end", [time_out, cancel])
@over_tcp
def test_ended_read_never_fills_its_buffer(impatient, any_peer, end):
    any_peer.memory[:], local = 7, np.zeros(LEN, np.uint8)
    warm(impatient, any_peer)
    any_peer.freeze()
    end(impatient.start_read(any_peer.name, local, any_peer.base))
    any_peer.thaw()
    warm(impatient, any_peer)
    assert not local.any()


@pytest.mark.parametrize("end", [time_out, cancel])
@over_tcp
def test_ended_write_never_reads_its_buffer(impatient, any_peer, end):
    local = noise(LEN)
    warm(impatient, any_peer)
    any_peer.freeze()
    end(impatient.start_write(any_peer.name, local, any_peer.base))
    local[:] = 255
    any_peer.thaw()
    warm(impatient, any_peer)
    assert not (any_peer.memory == 255).any()


@over_tcp
def test_timed_out_write_does_not_land_after_the_thaw(impatient, peer):
    warm(impatient, peer)
    peer.freeze()
    with pytest.raises(TimeoutError):
        impatient.write(peer.name, noise(32 * KIB), peer.base)
    peer.thaw()
    warm(impatient, peer)
    assert not peer.memory[: 32 * KIB].any()


@on_each_path
def test_failed_batch_stops_using_its_buffer(engine, peer):
    peer.memory[:], local = 7, np.zeros(LEN, np.uint8)
    blocks = [(at, at, MIB) for at in range(0, LEN, MIB)]
    blocks[5] = (0, LEN, 1)
    with pytest.raises(kvferry.RefusedError, match=f"1 bytes at {peer.base + LEN:#x}"):
        engine.read(peer.name, local, peer.base, blocks)
    local[:] = 0
    warm(engine, peer)
    assert not local.any()


@pytest.mark.parametrize("verb", ["write", "read"])
@on_each_path
def test_unregister_cuts_off_a_busy_peer(engine, any_peer, verb):
    local, any_peer.memory[:] = noise(LEN), 7
    region = engine.register(local)
    transfer = f"engine.transfer_sync_{verb}({engine.name!r}, base, {region.address}, {LEN})"
    any_peer.start(f"result = any({transfer} for _ in range(1000))")
    eventually(
        lambda: local[LEN // 2] == any_peer.memory[LEN // 2] and local[1] == any_peer.memory[1]
    )
    region.unregister()
    local[:] = 255
    assert any_peer.result(), "the peer never failed"
    assert (local == 255).all()
    assert not (any_peer.memory == 255).any()


def test_unregister_does_not_wait_for_a_stalled_writer(peer):
    with wire.connect_data(peer.port) as connection:
        connection.sendall(wire.head(wire.WRITE, peer.base, 8) + b"half")
        eventually(lambda: peer.memory[3])
        assert peer.call("unregister_memory", peer.base) == 0
        # Not even a new region in the same place lets the old write go on.
        assert peer.call("register_memory", peer.base, 8) == 0
        connection.sendall(b"rest")
        assert wire.receive(connection, 9) == wire.REFUSED
    assert peer.memory[:8].tobytes() == b"half\0\0\0\0"


OUTSIDE = [(-1, 2), (KIB - 1, 2), (2 * KIB - 1, 2), (2 * KIB, 1), (0, 2 * KIB)]


@pytest.fixture
def fenced(peer):
    """A peer with two adjacent regions of 1 KiB, amid memory that it has not registered."""
    assert peer.call("unregister_memory", peer.base) == 0
    peer.base += KIB
    assert peer.call("batch_register_memory", [peer.base, peer.base + KIB], [KIB, KIB]) == 0
    peer.memory[: 4 * KIB] = 7
    yield peer
    assert (peer.memory[: 4 * KIB] == 7).all()


@on_each_path
def test_range_outside_one_region_is_refused(engine, fenced):
    for offset, length in OUTSIDE:
        local = np.zeros(length, np.uint8)
        for transfer in engine.write, engine.read:
            with pytest.raises(kvferry.RefusedError, match="not inside one of its registered"):
                transfer(fenced.name, local, fenced.base + offset)
            assert not local.any()
    local = np.zeros(2 * KIB, np.uint8)
    engine.read(fenced.name, local, fenced.base, [(0, 0, KIB), (KIB, KIB, KIB)])
    assert (local == 7).all()


@pytest.mark.parametrize("opcode", [wire.READ, wire.WRITE, wire.READ_V1, wire.WRITE_V1, 0xFF])
def test_raw_request_outside_one_region_is_refused(fenced, opcode):
    ranges = [(fenced.base + offset, length) for offset, length in OUTSIDE]
    ranges += [(fenced.base, 0), (fenced.base, (1 << 64) - 1), ((1 << 64) - 1, 2), (0, 8)]
    for start, length in ranges:
        with wire.connect_data(fenced.port) as connection:
            connection.sendall(wire.head(opcode, start, length) + b"xx")
            assert wire.receive(connection, 9) == (wire.REFUSED if opcode & wire.READ else b"")


@over_tcp
def test_refusals_do_not_flood_the_log(start_peer, engine, capfd):
    peer = start_peer()
    for _ in range(100):
        with pytest.raises(kvferry.RefusedError):
            engine.write(peer.name, b"x", 8)
    assert capfd.readouterr().err.count("refused") == 7


@over_tcp
def test_killed_peer_fails_the_transfer_under_way(engine, any_peer):
    warm(engine, any_peer)
    any_peer.freeze()
    transfer = engine.start_write(any_peer.name, noise(LEN), any_peer.base)
    any_peer.kill()
    with pytest.raises(kvferry.UnreachableError, match=any_peer.name):
        transfer.wait()
    with pytest.raises(ConnectionError, match="no engine at"):
        engine.write(any_peer.name, b"x", any_peer.base)


@over_tcp
def test_killed_initiator_leaves_nothing_behind(start_peer):
    target, initiator = start_peer(), start_peer()
    descriptor_count, initiator.memory[:] = target.descriptor_count(), 7
    transfer = f"engine.transfer_sync_write({target.name!r}, base, {target.base}, {LEN})"
    initiator.start(f"any({transfer} for _ in range(1000))")
    eventually(lambda: target.memory[0])
    initiator.kill()
    eventually(lambda: target.descriptor_count() == descriptor_count)
    assert target.call("unregister_memory", target.base) == 0


@on_each_path
def test_restarted_peer_is_reached_by_the_next_call(engine, start_peer):
    name = f"{HOST}:0"
    for mark in range(1, 4):
        peer = start_peer()
        name = peer.run(f"""
            import kvferry
            named = kvferry.Engine({name!r})
            named.register(memory)
            result = named.name
        """)
        engine.write(name, np.full(LEN, mark, np.uint8), peer.base)
        assert (peer.memory == mark).all()
        peer.kill()


@pytest.mark.parametrize("is_connected", [False, True])
@over_tcp
def test_frozen_peer_delays_only_its_own_transfers(engine, start_peer, is_connected):
    frozen, healthy, data = start_peer(), start_peer(), noise(MIB)
    if is_connected:
        warm(engine, frozen)
    frozen.freeze()
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(engine.write, frozen.name, data, frozen.base) for _ in range(10)]
        stuck = [engine.start_write(frozen.name, data, frozen.base) for _ in range(100)]
        engine.write(healthy.name, data, healthy.base)
        engine.start_write(healthy.name, noise(LEN), healthy.base).wait()
        assert healthy.call("send_probe", engine.name) == 0
        assert not any(each.done() for each in calls + stuck)
        frozen.thaw()
        for call in calls:
            call.result()
    for transfer in stuck:
        transfer.wait()
    assert np.array_equal(frozen.memory[:MIB], data)


def test_every_wait_on_a_frozen_peer_has_a_deadline(impatient, peer):
    peer.freeze()
    queued = [impatient.start_write(peer.name, b"x", peer.base) for _ in range(40)]
    for wait in [
        lambda: impatient.probe(peer.name),
        lambda: impatient.notify(peer.name, "a", "b"),
        lambda: impatient.write(peer.name, b"x", peer.base),
        *(transfer.wait for transfer in queued),
    ]:
        with pytest.raises(kvferry.TimedOutError, match=peer.name):
            wait()


def test_silent_connections_hold_up_nobody(impatient, peer):
    silent = [wire.connect(peer.port) for _ in range(20)]
    silent += [wire.connect_data(peer.port) for _ in range(20)]
    for connection in silent[::2]:
        connection.sendall(b"\x05")
    impatient.write(peer.name, b"x", peer.base)
    assert peer.memory[0] == ord("x")
    for connection in silent:
        connection.close()


def test_stalled_request_is_dropped_but_an_idle_connection_is_not(start_peer):
    peer = start_peer(env={"KVFERRY_TIMEOUT": "0.3"})
    with wire.connect_data(peer.port) as idle, wire.connect_data(peer.port) as stalled:
        stalled.sendall(wire.head(wire.WRITE, peer.base + 8, 8))
        assert wire.receive(stalled, 1) == b""
        idle.sendall(wire.head(wire.READ, peer.base, 1))
        assert wire.receive(idle, 9) == wire.OK + b"\0"


def test_malformed_control_messages_do_no_harm(engine, peer):
    for request in [
        wire.frame(wire.NOTIFY, b"[]"),
        wire.frame(wire.NOTIFY, b'{"name":1,"notify_msg":{}}'),
        wire.frame(wire.NOTIFY, b'{"name":"\xff","notify_msg":""}'),
        wire.frame(wire.PROBE, b"[" * 100_000),
        wire.frame(wire.METADATA, b"{"),
        wire.frame(wire.METADATA, b""),
        wire.frame(0, b'{"qp_num":'),
        wire.frame(9, b"{}"),
        b"\xff" * 9,
    ]:
        assert wire.ask(peer.port, request) is None, request[:40]
    _, refusal = wire.ask(peer.port, wire.frame(0, b'{"qp_num":["x"]}'))
    assert "no RDMA transport" in refusal["reply_msg"]
    assert wire.ask(peer.port, wire.frame(0, b'{"qp_num":[7]}'))[1]["reply_msg"]
    engine.probe(peer.name)
    assert peer.eval("engine.get_notifies()") == []


def test_random_bytes_on_the_data_port_do_no_harm(engine, peer):
    instance = wire.descriptor_of(peer.port)["kvferry"]["instance"]
    hello = b"kvferry\xff" + (1).to_bytes(8, "little") + instance.to_bytes(8, "little")
    for seed in range(100):
        with wire.connect_data(peer.port) as connection:
            connection.sendall(hello * (seed % 2) + noise(200, seed).tobytes())
            assert len(wire.receive(connection, 100)) <= 8
    warm(engine, peer)
    assert not peer.memory.any()


@on_each_path
def test_registered_but_unmapped_memory_fails_the_transfer_alone(engine, peer):
    assert peer.call("register_memory", 4096, 4096) == 0
    with pytest.raises(kvferry.RefusedError, match="unmapped"):
        engine.write(peer.name, b"x", 4096)
    with pytest.raises(kvferry.Error, match=peer.name):
        engine.read(peer.name, bytearray(1), 4096)
    engine.write(peer.name, b"x", peer.base)


@on_each_path
def test_engine_reaches_itself(engine):
    source, destination = noise(LEN), np.zeros(LEN, np.uint8)
    engine.register(destination)
    engine.write(engine.name, source, address(destination))
    assert np.array_equal(source, destination)


@on_each_path
@pytest.mark.parametrize("is_managed", [False, True])
def test_transfer_to_oneself_must_not_overlap(engine, start_engine, is_managed):
    memory = np.asarray(engine.allocate(8 * MIB)) if is_managed else np.zeros(8 * MIB, np.uint8)
    if not is_managed:
        engine.register(memory)
    start, memory[:] = kvferry.address_of(memory), noise(8 * MIB)
    swap = [(0, MIB, MIB), (MIB, 0, MIB)]
    for initiator in engine, start_engine(HOST):
        for move in initiator.write, initiator.read:
            for arguments in (memory[:-1], start + 1), (memory[1:], start), (memory, start, swap):
                with pytest.raises(kvferry.InvalidInputError, match="overlaps"):
                    move(engine.name, *arguments)
            move(engine.name, memory, start)
    assert np.array_equal(memory, noise(8 * MIB))
    engine.write(engine.name, memory[:MIB], start + MIB)
    assert np.array_equal(memory[MIB : 2 * MIB], memory[:MIB])
