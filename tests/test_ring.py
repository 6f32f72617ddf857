"""The ring of the same-host path: peers that break its rules, and ends that stop in a copy."""

import ctypes
import fcntl
import json
import mmap
import os
import socket
import struct
import textwrap
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, address, assert_moves, build_library, eventually, noise

TICKET, WELCOME, WAKE, FILE = 1, 2, 3, 4
CONNECTION = 0
TARGET_COUNT, STATUSES, FIRST_REQUEST, FIRST_PAYLOAD = 128, 256, 4096, 8192
TOKENS = [(at * KIB, 2 * at * KIB, KIB) for at in range(8192)]


def message(*words):
    return struct.pack("<3Q", *words, *[0] * (3 - len(words)))


def socket_name(port):
    offer = wire.descriptor_of(port)["kvferry"]["same_host"]
    return f"\0kvferry-{offer['boot_id']}-{offer['socket']:016x}"


def connect(name):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(20)
    connection.connect(name)
    return connection


class RawLane:
    """An initiator's end of a ring, made by hand."""

    def __init__(self, peer):
        self.ticket = wire.ask(peer.port, wire.frame(CONNECTION, b'{"same_host": 0}'))[1]["ticket"]
        self.socket = connect(socket_name(peer.port))
        self.fd = self.ask(TICKET, *self.ticket)
        self.ring = mmap.mmap(self.fd, 0)

    def ask(self, *words):
        self.socket.send(message(*words))
        return next(iter(socket.recv_fds(self.socket, 24, 1)[1]), None)

    def publish(self, count):
        struct.pack_into("<I", self.ring, 0, count)
        with suppress(ConnectionError):
            self.socket.send(message(WAKE))

    def first_status(self, is_write, start, nbytes):
        struct.pack_into("<3Q", self.ring, FIRST_REQUEST, nbytes, start, is_write)
        self.publish(1)
        eventually(lambda: self.ring[TARGET_COUNT])
        return self.ring[STATUSES]

    def close(self):
        self.ring.close()
        os.close(self.fd)
        self.socket.close()


@pytest.mark.parametrize("is_write", [False, True])
def test_target_checks_the_bounds(peer, is_write):
    peer.memory[:] = 7
    assert peer.call("unregister_memory", peer.base) == 0
    assert peer.call("register_memory", peer.base + KIB, KIB) == 0
    for offset, nbytes, status in (KIB - 1, 2, 1), (2 * KIB - 1, 2, 1), (KIB, 0, 1), (KIB, 2, 0):
        with closing(RawLane(peer)) as lane:
            assert lane.first_status(is_write, peer.base + offset, nbytes) == status
            assert lane.ring[FIRST_PAYLOAD] == (7 if (status, is_write) == (0, False) else 0)
    assert np.flatnonzero(peer.memory != 7).tolist() == [KIB, KIB + 1] * is_write


def test_scribbling_on_a_ring_harms_nobody_else(engine, peer):
    rng, end = np.random.default_rng(0), 64 * KIB
    assert peer.call("unregister_memory", peer.base) == 0
    assert peer.call("register_memory", peer.base, end) == 0
    for _ in range(200):
        with closing(RawLane(peer)) as lane:
            words = np.frombuffer(lane.ring, np.uint64)
            # Requests that are nearly right, which go on changing while the target reads them.
            likely = [0, 1, 9, 257, 777, KIB, end, 1 << 63, peer.base, peer.base + end - 8]
            for _ in range(5):
                words[:] = rng.choice(np.array(likely, np.uint64), len(words))
                words[(STATUSES + 64) // 8] = 0
                lane.publish(rng.integers(1, 9))
            del words
    assert peer.eval("engine.get_rpc_port()") and not peer.memory[end:].any()
    assert_moves(engine, peer)


def test_count_that_runs_ahead_ends_the_lane(peer):
    with closing(RawLane(peer)) as lane:
        lane.publish(0xFFFF_FFFF)
        assert lane.socket.recv(24) == b"" and lane.ring[TARGET_COUNT] == 0


def test_writes_of_a_dead_initiator_do_not_land(peer):
    with closing(RawLane(peer)) as lane:
        peer.freeze()
        struct.pack_into("<3Q", lane.ring, FIRST_REQUEST, 1, peer.base, True)
        lane.ring[FIRST_PAYLOAD] = 7
        lane.publish(1)
    peer.thaw()
    eventually(lambda: "kvferry-ring" not in Path(f"/proc/{peer.process.pid}/maps").read_text())
    assert peer.memory[0] == 0


def test_file_that_is_slow_to_close_holds_up_no_worker(engine, peer):
    name = socket_name(peer.port)
    with socket.create_server((HOST, 0)) as unread:
        peer.freeze()
        for _ in range(4):
            with socket.create_connection(unread.getsockname()) as lingering:
                lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 60))
                lingering.send(bytes(32 * MIB), socket.MSG_DONTWAIT)
                os.seteuid(4321)
                try:
                    stranger = connect(name)
                finally:
                    os.seteuid(0)
                with stranger:
                    socket.send_fds(stranger, [message(WAKE)], [lingering.fileno()])
        peer.thaw()
        assert (
            engine.write(peer.name, noise(8 * MIB), peer.base, TOKENS, timeout=4) == "shared-ring"
        )


@pytest.mark.usefixtures("ring_only")
def test_registered_file_that_was_cut_short_is_an_error(engine, peer, tmp_path):
    (path := tmp_path / "cache").write_bytes(bytes(MIB))
    start = peer.run(f"""
        mapped = mmap.mmap(os.open({str(path)!r}, os.O_RDWR), 0)
        result = ctypes.addressof(ctypes.c_char.from_buffer(mapped))
        assert engine.register_memory(result, {MIB}) == 0
    """)
    data = noise(MIB)
    assert engine.write(peer.name, data, start) == "shared-ring"
    assert path.read_bytes() == data.tobytes()
    os.truncate(path, 0)
    with pytest.raises(kvferry.RefusedError, match="unmapped"):
        engine.write(peer.name, data, start)


def test_no_passed_file_can_shrink(peer):
    peer.call("allocate_managed_buffer", KIB)
    with closing(RawLane(peer)) as lane:
        for fd in os.dup(lane.fd), lane.ask(FILE, 0), lane.ask(FILE, 1):
            with pytest.raises(PermissionError):
                os.ftruncate(fd, 0)
            os.close(fd)
        assert lane.ask(FILE, 99) is None


def test_ticket_admits_once_and_strangers_use_up_nothing(engine, peer):
    name, before = socket_name(peer.port), peer.descriptor_count()
    with closing(RawLane(peer)) as lane:
        for first in message(TICKET, *lane.ticket), message(FILE, 0), b"hello":
            with connect(name) as stranger:
                stranger.send(first)
                assert socket.recv_fds(stranger, 24, 1)[:2] == (b"", [])
    with ExitStack() as strangers:
        for _ in range(300):
            strangers.enter_context(connect(name))
        assert engine.write(peer.name, noise(8 * MIB), peer.base, TOKENS) == "shared-ring"
        eventually(lambda: peer.descriptor_count() < before + 80, seconds=3)


@pytest.mark.parametrize("trick", ["false receipt", "unsealed ring", "short ring"])
def test_initiator_takes_no_ring_that_could_crash_it(engine, peer, trick, capfd):
    """The peer's control port is real, and the socket that its descriptor names is not."""
    name, admission = socket_name(peer.port)[:-16] + f"{os.getpid():016x}", {}

    def change(part):
        if b'"receipt"' in part:
            admission.update(json.loads(part[9:]))
        if b'"boot_id"' not in part:
            return part
        descriptor = json.loads(part[9:])
        descriptor["kvferry"]["same_host"]["socket"] = os.getpid()
        return wire.frame(wire.METADATA, json.dumps(descriptor).encode())

    def serve():
        fd = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, KIB if trick == "short ring" else MIB)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK * (trick != "unsealed ring"))
        with listener.accept()[0] as connection:
            connection.recv(24)
            receipt = admission["receipt"] ^ (trick == "false receipt")
            socket.send_fds(connection, [message(WELCOME, receipt)], [fd])
            connection.recv(24)
        os.close(fd)

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(name)
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        with wire.relay(peer.port, change) as (front, _):
            assert engine.write(front, b"x", peer.base) == "tcp"
    cause = "is not the peer" if trick == "false receipt" else "could shrink"
    assert cause in capfd.readouterr().err


@pytest.mark.usefixtures("ring_only")
@pytest.mark.parametrize("change", ["mprotect(at, 1 << 20, 1)", "munmap(at, 1 << 20)"])
def test_memory_that_a_copy_cannot_write_is_an_error_at_either_end(compat, peer, change):
    """Each end has copied this memory before, and so has known it as writable."""
    code = f"""
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        at = ctypes.c_void_p(libc.mmap(None, 1 << 20, 3, 0x22, -1, 0))
        result = at.value
        def spoil():
            assert engine.unregister_memory(at.value) == 0
            assert libc.{change} == 0 == engine.register_memory(at.value, 1 << 20)
        assert engine.register_memory(at.value, 1 << 20) == 0
    """
    here = {"ctypes": ctypes, "engine": compat}
    exec(textwrap.dedent(code), here)
    good, theirs = address(memory := noise(MIB)), peer.run(code)
    for _ in range(20):
        assert compat.transfer_sync_write(peer.name, good, theirs, MIB) == 0
        assert compat.transfer_sync_read(peer.name, here["result"], peer.base, MIB) == 0
    peer.run("spoil()")
    here["spoil"]()
    assert compat.transfer_sync_write(peer.name, good, theirs, MIB) == -1
    assert compat.transfer_sync_read(peer.name, here["result"], peer.base, MIB) == -1
    assert compat.transfer_sync_write(peer.name, good, peer.base, MIB) == 0
    assert np.array_equal(peer.memory[:MIB], memory)


def test_write_that_a_frozen_target_is_copying_lands_over_no_later_one(start_engine, peer):
    engine, old, new = start_engine(HOST, timeout=0.3), noise(8 * MIB), bytes([255]) * 16 * MIB
    for _ in range(150):
        # With connections to spare, the later write needs nothing of the frozen target.
        for each in [engine.start_write(peer.name, new, peer.base) for _ in range(4)]:
            each.wait()
        transfer = engine.start_write(peer.name, old, peer.base, TOKENS * 50, timeout=30)
        eventually(lambda: peer.memory[0] != 255)
        peer.freeze()
        started = time.monotonic()
        transfer.cancel()
        was_copying = time.monotonic() - started > 0.5
        later = engine.start_write(peer.name, new, peer.base, timeout=30)
        time.sleep(0.1)
        peer.thaw()
        later.wait()
        assert engine.write(peer.name, new[: 8 * KIB], peer.base + 32 * MIB, TOKENS[:8] * 9)
        assert (peer.memory[: len(new)] == 255).all()
        if was_copying:
            assert engine.write(peer.name, new, peer.base) == "cross-memory"
            return
    pytest.fail("the target never froze in a copy")


def test_frozen_initiator_holds_up_no_unregister(impatient, peer):
    region = impatient.register(memory := np.zeros(16 * MIB, np.uint8))
    peer.memory[:] = 7
    lists = f"[base] * 9999, range({region.address}, {region.address + 9999 * KIB}, {KIB})"
    transfer = f"engine.batch_transfer_sync_write({impatient.name!r}, {lists}, [{KIB}] * 9999)"
    peer.start(f"result = any({transfer} for _ in range(10_000))")
    eventually(lambda: memory[0])
    peer.freeze()
    region.unregister()
    memory[:] = 0
    peer.thaw()
    assert peer.result() and not memory.any()


def test_idle_rings_use_no_cpu(engine, peer):
    def busy_seconds():
        files = Path(f"/proc/{peer.process.pid}/task").glob("*/schedstat")
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9 + time.process_time()

    assert engine.write(peer.name, noise(8 * MIB), peer.base, TOKENS) == "shared-ring"
    time.sleep(0.1)
    before = busy_seconds()
    time.sleep(1)
    assert busy_seconds() - before < 0.02


@pytest.mark.parametrize(("core_count", "ring_count"), [(2, 1), (8, 4)])
def test_large_batch_takes_a_ring_for_every_two_cores(
    start_peer, tmp_path_factory, core_count, ring_count
):
    library = build_library(Path(__file__).with_name("cores.c"), tmp_path_factory)
    env = {"LD_PRELOAD": str(library), "CORE_COUNT": str(core_count), "PEER_LISTENS_AS": "4321"}
    initiator, target = start_peer(env=env), start_peer(env=env)
    for seed in range(3):
        initiator.memory[:] = noise(64 * MIB, seed)
        one = target.name, initiator.base, target.base, 64 * MIB
        assert initiator.call("transfer_sync_write", *one) == 0
        assert np.array_equal(initiator.memory, target.memory)
    assert Path(f"/proc/{target.process.pid}/maps").read_text().count("kvferry-ring") == ring_count


def test_small_calls_keep_the_gil_only_until_they_must_sleep(engine, peer):
    engine.write(peer.name, bytes(32), peer.base, [(at, 2 * at, 1) for at in range(32)])
    peer.freeze()
    threading.Timer(0.2, peer.thaw).start()
    blocks = [(at, 2 * at, 1) for at in range(32)]
    assert engine.write(peer.name, b"x" * 32, peer.base, blocks, timeout=20) == "shared-ring"
