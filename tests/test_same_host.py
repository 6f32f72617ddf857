"""Which path two processes of one host take, and when they fall back to TCP."""

import json
import os
import re
import socket
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, Peer, address, noise, run_python, scatter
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


@pytest.mark.parametrize(
    ("size", "count", "path"),
    [(1152, 1, "cross-memory"), (1152, 500, "shared-ring"), (32 * KIB, 500, "cross-memory")],
)
def test_path_to_the_peers_own_memory_follows_the_blocks(engine, peer, size, count, path):
    there, index = scatter(32 * MIB, size, count, seed=1)
    blocks = [(at * size, offset, size) for at, offset in enumerate(there)]
    data, back = noise(size * count), noise(size * count, 1)
    assert engine.write(peer.name, data, peer.base, blocks) == path
    assert engine.read(peer.name, back, peer.base, blocks) == path
    assert np.array_equal(peer.memory[index], data) and np.array_equal(back, data)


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


def test_direct_copy_does_not_need_a_frozen_target(impatient, peer):
    managed, data = allocate(peer, 32 * MIB), noise(32 * MIB)
    impatient.write(peer.name, b"x", managed)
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
    """A way to the peer's control port, which changes the claims in its descriptor."""

    def change(part):
        if b'"boot_id"' not in part:
            return part
        descriptor = json.loads(part[9:])
        descriptor["kvferry"]["same_host"] |= claims
        return wire.frame(wire.METADATA, json.dumps(descriptor).encode())

    return wire.relay(peer.port, change)


def assert_falls_back(engine, peer, claims):
    with forged(peer, **claims) as (front, _):
        for seed in range(3):
            data = noise(32 * MIB, seed)
            assert engine.write(front, data, peer.base) == "tcp"
            assert np.array_equal(peer.memory[: len(data)], data)


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"boot_id": "another host's"}, None),
        ({"version": "a later release's"}, None),
        ({"version": 99}, "another version"),
        ({"socket": 1}, "takes no connection"),
        ({"identity": {"namespace": 1, "file": None}}, "KVFERRY_SOCKET_DIR"),
    ],
)
def test_false_claim_leads_to_tcp(engine, peer, claims, cause, capfd):
    assert_falls_back(engine, peer, claims)
    warnings = capfd.readouterr().err.splitlines()
    assert [FALLBACK in line and cause in line for line in warnings] == [True] * bool(cause)


def test_another_engine_on_the_peers_socket_is_left_alone(engine, start_peer, capfd):
    peer, other = start_peer(), start_peer()
    assert_falls_back(engine, peer, wire.descriptor_of(other.port)["kvferry"]["same_host"])
    assert not other.memory.any() and "false ticket" in capfd.readouterr().err


CONTAINER = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"


def test_containers_need_no_setting(start_peer, capfd):
    initiator, target = (start_peer(launcher=CONTAINER) for _ in range(2))
    paths = paths_from(initiator, target, target.base, allocate(target, MIB))
    assert paths == ["shared-ring", "shared-memory"] and capfd.readouterr().err == ""


def test_containers_with_networks_of_their_own_meet_in_a_folder(
    network, start_peer, tmp_path, capfd
):
    # Longer than the address of a socket can be.
    folder = tmp_path / ("a folder " * 15) / "sockets"

    def start(host, is_shared):
        env = {"KVFERRY_TOKEN": "pods", "KVFERRY_SOCKET_DIR": str(folder) * is_shared}
        with host.entered():
            return start_peer(host=host.address, env=env, launcher=CONTAINER)

    here, there = network.add_host(), network.add_host()
    initiator, target, outsider = start(here, True), start(there, True), start(there, False)
    paths = paths_from(initiator, target, target.base, allocate(target, MIB))
    assert paths == ["shared-ring", "shared-memory"] and capfd.readouterr().err == ""
    assert paths_from(initiator, outsider, outsider.base) == ["tcp"]
    assert capfd.readouterr().err.count("KVFERRY_SOCKET_DIR") == 1

    # Whoever can write the folder is shown no ticket by taking a socket's name.
    before, later = set(folder.iterdir()), start(there, True)
    [path] = set(folder.iterdir()) - before
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as impostor:
        impostor.bind(str(tmp_path / "s"))
        impostor.listen()
        (tmp_path / "s").replace(path)
        assert paths_from(initiator, later, later.base) == ["tcp"]
        with pytest.raises(BlockingIOError):
            impostor.accept()


def test_folder_keeps_only_the_sockets_of_living_engines(start_peer, tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_SOCKET_DIR", f" '{tmp_path}/' ")
    (tmp_path / "notes").touch()
    start_peer()
    expected = set(tmp_path.iterdir())
    start_peer().kill()
    assert len(set(tmp_path.iterdir()) - expected) == 1
    kvferry.Engine(HOST).close()
    assert set(tmp_path.iterdir()) == expected and len(expected) == 2
    monkeypatch.setenv("KVFERRY_SOCKET_DIR", f"{tmp_path}/notes")
    with pytest.raises(kvferry.InvalidInputError, match=r"KVFERRY_SOCKET_DIR names .*notes"):
        kvferry.Engine(HOST)


def test_store_copies_once_between_containers(master, start_peer):
    holder, client = (start_peer(launcher=CONTAINER) for _ in range(2))
    holder.run(f"import kvferry; store = kvferry.Store({master.address!r}, segment='8MB')")
    paths = client.run(f"""
        import kvferry
        native, value = kvferry.Engine(host), os.urandom({MIB})
        store = kvferry.Store({master.address!r}, engine=native)
        assert store.put("key", value) and store.get("key") == value
        result = [row.path for row in native.traffic()]
    """)
    assert paths == ["shared-memory"] * 2


@pytest.mark.parametrize("end", ["initiator", "target"])
def test_another_user_gets_the_ring_and_no_mapping(start_peer, monkeypatch, end):
    monkeypatch.setenv("KVFERRY_TOKEN", "for another user")
    target = start_peer(env={"PEER_LISTENS_AS": "4321"} if end == "target" else {})
    initiator = start_peer()
    initiator.run(f"if {end == 'initiator'}: os.setuid(4321)")
    assert paths_from(initiator, target, target.base, allocate(target, MIB)) == ["shared-ring"] * 2
    assert "kvferry-memory" not in Path(f"/proc/{initiator.process.pid}/maps").read_text()


@pytest.mark.parametrize("call", ["readv", "writev"])
def test_seccomp_leads_quietly_to_the_ring(start_peer, call, capfd):
    initiator, target = start_peer(), start_peer()
    initiator.run(f"import seccomp; seccomp.refuse({call!r})")
    paths = paths_from(initiator, target, target.base, allocate(target, MIB))
    assert paths == ["shared-ring", "shared-memory"] and capfd.readouterr().err == ""


def test_batch_of_both_kinds_of_memory_needs_no_tracing(start_peer):
    initiator, target = start_peer(launcher=CONTAINER), start_peer()
    managed = allocate(target, MIB)
    initiator.memory[: 2 * MIB] = data = noise(2 * MIB)
    lists = [initiator.base, initiator.base + MIB], [managed, target.base], [MIB, MIB]
    assert initiator.call("batch_transfer_sync_write", target.name, *lists) == 0
    target.run(f"memory[{MIB} : {2 * MIB}] = engine.read_bytes_from_buffer({managed}, {MIB})")
    assert np.array_equal(target.memory[: 2 * MIB], np.roll(data, MIB))


def test_refusal_after_the_set_up_fails_no_transfer(start_peer):
    initiator, target = start_peer(), start_peer()
    assert paths_from(initiator, target, target.base) == ["cross-memory"]
    initiator.run("import seccomp; seccomp.refuse('writev'); seccomp.refuse('readv')")
    assert paths_from(initiator, target, target.base, target.base) == ["shared-ring"] * 2


def run_restricted(restriction):
    """The path from an engine to itself, and its log."""
    done = run_python(
        f"""
        import resource, signal, kvferry, seccomp
        {restriction}
        engine = kvferry.Engine("{HOST}")
        print(engine.write(engine.name, b"x", kvferry.address_of(memory := engine.allocate(1))))
        """,
        PYTHONPATH=str(Path(__file__).parent),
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


def test_token_gates_the_set_up(start_service, start_engine):
    service = start_service(Redis)
    target = start_engine("target", metadata=service.url, token="right")
    region = target.register(memory := np.zeros(1, np.uint8))
    for token in None, "wrong":
        with pytest.raises(kvferry.DeniedError):
            start_engine(f"{token}", metadata=service.url, token=token).write(
                "target", b"x", address(memory)
            )
    assert not memory.any()
    friend = start_engine("friend", metadata=service.url, token="right")
    assert friend.write("target", b"x", region.address) == "cross-memory"
