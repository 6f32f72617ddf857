"""The heap-free sidecar, under kvferry and under Mooncake's wheel."""

import os
import re
import socket
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import kvferry
from peers import HOST, KIB, MIB, assert_moves, noise, scatter

LEN = 32 * MIB


@pytest.fixture(scope="module")
def program():
    return Path(os.environ.get("SIDECAR") or pytest.fail("run the tests with scripts/test"))


@pytest.fixture
def sidecar(program, tmp_path):
    with running(program, tmp_path, HOST) as sidecar:
        yield sidecar


@contextmanager
def running(program, folder, host, *networks):
    """The process, with the `name`, `base` and `memory` of a `Peer`."""
    memory = np.memmap(folder / "region", np.uint8, "w+", shape=LEN)
    command = [program, f"{host}:0", memory.filename, *networks]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.name, *_, base = process.stdout.readline().split()
        process.base, process.memory = int(base, 16), memory
        try:
            yield process
            assert process.poll() is None
        finally:
            process.kill()


def dial(port):
    return socket.create_connection((HOST, int(port)), 20)


def resident_beyond_region(sidecar):
    maps = re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{sidecar.pid}/smaps").read_text())
    assert not any("[heap]" in it for it in maps)
    others = [it for it in maps if not it.startswith(f"{sidecar.base:x}-")]
    return sum(int(re.search(r"^Rss: +(\d+) kB", it, re.M)[1]) for it in others) * KIB


def test_peers_read_and_write_it(sidecar, any_peer):
    size, count = 4 * KIB, 500
    offsets, index = scatter(LEN, size, count, seed=1)
    assert any_peer.call("get_first_buffer_address", sidecar.name) == sidecar.base
    here, there = ((base + offsets).tolist() for base in (any_peer.base, sidecar.base))
    any_peer.memory[:LEN] = noise(LEN)
    sizes = [size] * count
    assert any_peer.call("batch_transfer_sync_write", sidecar.name, here, there, sizes) == 0
    assert np.array_equal(sidecar.memory[index], any_peer.memory[index])
    assert np.count_nonzero(sidecar.memory) == size * count
    sidecar.memory[:] = noise(LEN, seed=2)
    assert any_peer.call("transfer_sync_read", sidecar.name, any_peer.base, sidecar.base, LEN) == 0
    assert np.array_equal(any_peer.memory[:LEN], sidecar.memory)
    assert resident_beyond_region(sidecar) < 2 * MIB


def test_it_admits_other_hosts_by_their_networks(program, tmp_path, network, start_engine, capfd):
    home, listed, stranger = (network.add_host() for _ in range(3))
    networks = f"10.0.0.0/8, {listed.address}"
    with home.entered(), running(program, tmp_path, home.address, networks) as sidecar:
        with stranger.entered(), pytest.raises(kvferry.DeniedError, match="in its NETWORKS"):
            start_engine(stranger.address).write(sidecar.name, b"x", sidecar.base)
        assert not sidecar.memory.any()
        for host in home, listed:
            with host.entered():
                assert_moves(start_engine(host.address), sidecar)
    assert re.search(f"turned {stranger.address}:.*NETWORKS", capfd.readouterr().err)


def test_it_is_small(program):
    assert program.stat().st_size < 100 * KIB


def test_it_serves_version_1(sidecar, start_engine, monkeypatch):
    monkeypatch.setenv("MC_TCP_PROTO", "1")
    assert_moves(start_engine(HOST), sidecar)


def test_it_refuses_what_is_outside_its_region(sidecar, engine):
    for start in sidecar.base - 1, sidecar.base + LEN - 1, 0:
        with pytest.raises(kvferry.RefusedError):
            engine.read(sidecar.name, bytearray(2), start)
        with pytest.raises(kvferry.Error):
            engine.write(sidecar.name, b"xx", start)
    assert not sidecar.memory.any()
    assert_moves(engine, sidecar)


def test_stalled_and_senseless_peers_delay_no_other(sidecar, engine):
    port = sidecar.name.rpartition(":")[2]
    with dial(port) as stalled, dial(port) as senseless:
        stalled.sendall(struct.pack("<QB", 100, 1))
        senseless.sendall(struct.pack("<QB", 1 << 40, 1))
        assert senseless.recv(1) == b""
        assert_moves(engine, sidecar)


def test_idle_connections_keep_no_peer_out(sidecar, engine):
    with ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(dial(sidecar.name.rpartition(":")[2]))
        assert_moves(engine, sidecar)
        assert resident_beyond_region(sidecar) < 2 * MIB


def test_bad_arguments_are_named(program, tmp_path):
    (tmp_path / "empty").touch()
    for arguments, cause in [
        ([], "usage"),
        (["0.0.0.0:0", "empty"], "by which peers reach"),
        ([f"{HOST}:0", "empty", "10.0.0/8"], "NETWORKS is a list"),
        ([f"{HOST}:0", "absent"], "No such file"),
        ([f"{HOST}:0", "empty"], "must not be empty"),
    ]:
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1 and cause in done.stderr
