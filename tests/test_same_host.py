"""Which path two processes of one host take, and when they fall back to TCP."""

import os
import re
import signal
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, Peer, address, assert_moves, noise, run_python, scatter
from services import Redis

FALLBACK = "is reached by TCP, which is slower than the same-host path"


def allocate(peer, nbytes):
    return peer.call("allocate_managed_buffer", nbytes)


def paths_from(initiator: Peer, target: Peer, *addresses):
    """Writes 1 MiB to each address with a native engine of `initiator`, and reads it back."""
    return initiator.run(f"""
        import kvferry
        native, result = globals().get("native") or kvferry.Engine(host), []
        for there in {addresses}:
            data, back = os.urandom({MIB}), bytearray({MIB})
            result.append(native.write({target.name!r}, data, there))
            assert native.read({target.name!r}, back, there) == result[-1] and back == data
    """)


def test_path_follows_the_peers_memory(engine, peer):
    managed = allocate(peer, KIB)
    assert engine.write(peer.name, b"own", peer.base) == "cross-memory"
    assert engine.write(peer.name, b"managed", managed) == "shared-memory"
    assert peer.eval(f"engine.read_bytes_from_buffer({managed}, 7).decode()") == "managed"
    both = bytearray(10)
    assert engine.read(peer.name, both, 0, [(0, peer.base, 3), (3, managed, 7)]) == "cross-memory"
    assert both == b"ownmanaged"
    assert engine.write(peer.name, b"", managed) is None
    transfer = engine.start_read(peer.name, both, managed)
    transfer.wait()
    assert transfer.path == "shared-memory"


@pytest.mark.parametrize(("size", "count"), [(1, 5000), (1152, 5000), (5 * MIB + 1, 3)])
def test_scattered_blocks_reach_a_managed_buffer(engine, peer, size, count):
    there, index = scatter(16 * MIB, size, count, seed=1)
    blocks = [(at * size, offset, size) for at, offset in enumerate(there)]
    managed, data, back = allocate(peer, 16 * MIB), noise(size * count), noise(size * count, 1)
    assert engine.write(peer.name, data, managed, blocks) == "shared-memory"
    peer.run(f"memory[: {16 * MIB}] = engine.read_bytes_from_buffer({managed}, {16 * MIB})")
    assert np.array_equal(peer.memory[index], data) and np.count_nonzero(peer.memory) == len(data)
    engine.read(peer.name, back, managed, blocks)
    assert np.array_equal(back, data)


def test_frozen_target_is_not_needed(impatient, peer):
    managed, data = allocate(peer, 32 * MIB), noise(32 * MIB)
    assert_moves(impatient, peer)
    peer.freeze()
    assert impatient.write(peer.name, data, managed) == "shared-memory"
    assert impatient.write(peer.name, data, peer.base) == "cross-memory"
    assert np.array_equal(peer.memory[: len(data)], data)


def test_target_counts_what_peers_moved(engine, start_peer):
    region = engine.register(np.zeros(32 * MIB, np.uint8))
    for _ in range(2):
        peer = start_peer()
        one = engine.name, peer.base, region.address
        assert peer.call("transfer_sync_write", *one, 32 * MIB) == 0
        assert peer.call("transfer_sync_read", *one, 5) == 0
        peer.kill()
    assert astuple(engine.stats()) == (0, 0, 10, 64 * MIB)


def test_only_large_batches_wake_other_threads(start_peer):
    initiator, target = start_peer(), start_peer()

    def wakes_for(nbytes):
        def count():
            files = Path(f"/proc/{initiator.process.pid}/task").glob("*/status")
            ours = [text for text in map(Path.read_text, files) if "kvferry-" in text]
            return sum(int(re.search(r"\nvoluntary_ctxt_switches:(.*)", text)[1]) for text in ours)

        before, one = count(), f"{target.name!r}, base, {target.base}, {nbytes}"
        assert not initiator.eval(f"any(engine.transfer_sync_write({one}) for _ in range(200))")
        return count() - before

    assert wakes_for(256 * KIB) < 20
    assert wakes_for(16 * MIB) > 50 or len(os.sched_getaffinity(0)) == 1


@pytest.mark.parametrize("end", ["initiator", "target"])
def test_either_end_turns_it_off_quietly(start_peer, end, capfd):
    off, on = start_peer(env={"KVFERRY_SAME_HOST": "0"}), start_peer()
    initiator, target = (off, on) if end == "initiator" else (on, off)
    assert paths_from(initiator, target, target.base, allocate(target, MIB)) == ["tcp", "tcp"]
    assert "memfd:kvferry" not in Path(f"/proc/{off.process.pid}/maps").read_text()
    assert capfd.readouterr().err == ""


def forged(peer, **claims):
    """A control port that gives the peer's descriptor, with other claims about its process."""
    descriptor = wire.descriptor_of(peer.port)
    descriptor["kvferry"]["same_host"] |= claims
    return wire.MockTarget(descriptor=descriptor)


def assert_falls_back(engine, peer, claims):
    with forged(peer, **claims) as front:
        for seed in range(3):
            data = noise(32 * MIB, seed)
            assert engine.write(front.name, data, peer.base) == "tcp"
            assert np.array_equal(peer.memory[: len(data)], data)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"boot_id": "another host's"}, None),
        ({"pid": "a later release's"}, None),
        ({"pid_namespace": 1}, "another pid namespace"),
        ({"version": 99}, "another version"),
        ({"pid": 1 << 30}, "not to be seen"),
        ({"secret": 1}, "is not the peer"),
        ({"descriptor": 0}, "is not the peer"),
    ],
)
def test_false_claim_leads_to_tcp(engine, peer, claims, cause, capfd):
    assert_falls_back(engine, peer, claims)
    warnings = capfd.readouterr().err.splitlines()
    assert [FALLBACK in line and cause in line for line in warnings] == [True] * bool(cause)


def test_another_engine_with_the_peers_pid_is_left_alone(engine, start_peer):
    peer, namesake = start_peer(), start_peer()
    assert_falls_back(engine, peer, {"pid": namesake.process.pid})
    assert not namesake.memory.any()


def test_forked_child_does_not_pass_for_its_parent(engine, peer, capfd):
    # It has the parent's addresses, and even its descriptor of the board.
    child = peer.run("import time\nif (result := os.fork()) == 0: time.sleep(60); os._exit(0)")
    try:
        assert_falls_back(engine, peer, {"pid": child})
    finally:
        os.kill(child, signal.SIGKILL)
    assert capfd.readouterr().err.count(FALLBACK) == 1


def test_root_does_not_trust_another_users_board(start_peer, capfd):
    initiator, target = start_peer(), start_peer()
    is_root = target.eval("os.getuid() == 0")
    board = wire.descriptor_of(target.port)["kvferry"]["same_host"]["descriptor"]
    target.run(f"os.fchown({board}, 65534 if {is_root} else -1, -1)")
    assert paths_from(initiator, target, target.base) == ["tcp" if is_root else "cross-memory"]
    assert capfd.readouterr().err.count("another user's") == is_root


def test_process_that_may_not_trace_uses_tcp(start_peer, capfd, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "for another user")
    initiator, target = start_peer(), start_peer()
    target.run("set_dumpable = 4; ctypes.CDLL(None).prctl(set_dumpable, ctypes.c_ulong(0))")
    initiator.run("if os.getuid() == 0: os.setuid(65534)")
    assert paths_from(initiator, target, target.base, allocate(target, MIB)) == ["tcp", "tcp"]
    assert capfd.readouterr().err.count("run both as one user") == 1


@pytest.mark.parametrize("call", ["readv", "writev"])
def test_seccomp_leads_to_tcp(start_peer, call, capfd):
    initiator, targets = start_peer(), [start_peer(), start_peer()]
    initiator.run(f"import seccomp; seccomp.refuse({call!r})")
    for target in targets:
        assert paths_from(initiator, target, target.base, allocate(target, MIB)) == ["tcp", "tcp"]
    assert capfd.readouterr().err.count("under seccomp, allow those calls") == 1


def test_refusal_after_the_set_up_fails_no_transfer(start_peer, capfd):
    initiator, target = start_peer(), start_peer()
    managed = allocate(target, MIB)
    assert paths_from(initiator, target, target.base) == ["cross-memory"]
    initiator.run("import seccomp; seccomp.refuse('writev'); seccomp.refuse('readv')")
    one = f"{target.name!r}, b'late'"
    assert initiator.eval(f"native.write({one}, {managed})") == "shared-memory"
    assert paths_from(initiator, target, target.base, target.base) == ["tcp", "tcp"]
    assert capfd.readouterr().err.count(FALLBACK) == 1


def run_restricted(restriction, **env):
    """The path from an engine to itself, and its log."""
    done = run_python(
        f"""
        import resource, signal, kvferry, seccomp
        {restriction}
        engine = kvferry.Engine("{HOST}")
        print(engine.write(engine.name, b"x", kvferry.address_of(memory := engine.allocate(1))))
        """,
        PYTHONPATH=str(Path(__file__).parent),
        **env,
    )
    return done.stdout.strip(), done.stderr


@pytest.mark.parametrize(
    ("restriction", "cause"),
    [
        ("seccomp.refuse('memfd_create')", "no shared memory"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))", "ulimit -f"),
    ],
)
def test_engine_works_without_memory_files(restriction, cause):
    path, log = run_restricted(restriction)
    assert path == "tcp" and log.count(cause) == 1


def test_ptrace_protection_is_loosened_only_on_request():
    # The kernel's refusal shows whether the engine asked.
    for setting, request_count in ("", 0), ("1", 1):
        path, log = run_restricted("seccomp.refuse('prctl')", KVFERRY_ALLOW_PTRACE=setting)
        assert (path, log.count("PR_SET_PTRACER")) == ("shared-memory", request_count)


def test_token_gates_the_set_up(start_service, start_engine):
    service = start_service(Redis)
    target = start_engine("target", metadata=service.url, token="right")
    region = target.register(memory := np.zeros(1, np.uint8))
    assert "same_host" not in service.records("target")[1]["kvferry"]
    for token in None, "wrong":
        with pytest.raises(kvferry.DeniedError):
            start_engine(f"{token}", metadata=service.url, token=token).write(
                "target", b"x", address(memory)
            )
    assert not memory.any()
    friend = start_engine("friend", metadata=service.url, token="right")
    assert friend.write("target", b"x", region.address) == "cross-memory"
