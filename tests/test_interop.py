"""On the wire with Mooncake: its own wheel, and mocks of its older releases."""

import sys
import time
from functools import cache, partial

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, address, eventually, noise, scatter
from wire import MockTarget

SHAPES = [(1, 1), (1152, 3000), (32 * KIB, 300), (20 * MIB + 1, 1)]
LEN = 48 * MIB


@cache
def first_contents():
    return noise(LEN, 1), noise(LEN, 2)


def exchange(initiator, target, log=str):
    for seed, (size, count) in enumerate(SHAPES):
        (here, here_bytes), (there, there_bytes) = (
            scatter(LEN, size, count, seed + salt) for salt in (0, 100)
        )
        lists = (here + initiator.base).tolist(), (there + target.base).tolist(), [size] * count
        for verb in "write", "read":
            local, remote = map(np.copy, first_contents())
            initiator.memory[:LEN], target.memory[:LEN] = local, remote
            call = partial(initiator.call, f"batch_transfer_sync_{verb}", target.name, *lists)
            started, code = time.monotonic(), call()
            # With a connection for each block, the wheel's 30 s timer can fire within seconds.
            if code and time.monotonic() - started < 20 and "progress within 30s" in log():
                code = call()
            assert code == 0
            if verb == "write":
                remote[there_bytes] = local[here_bytes]
            else:
                local[here_bytes] = remote[there_bytes]
            yield initiator.memory[:LEN], local
            yield target.memory[:LEN], remote


def test_generated_calls_give_mooncakes_results(start_peer, mooncake_python):
    results = []
    for python in sys.executable, mooncake_python:
        initiator, target = start_peer(python, nbytes=MIB), start_peer(python, nbytes=MIB)
        initiator.memory[:], target.memory[:] = noise(MIB, 1), noise(MIB, 2)
        calls = initiator.run(f"""
            from generated_calls import run_engine
            result = run_engine(engine, base, {target.name!r}, {target.base}, 1, 600)
        """)
        results.append([*calls, target.memory[: 4 * KIB].tolist()])
    differing = [pair for pair in zip(*results, strict=True) if pair[0] != pair[1]]
    assert not differing, "\n".join(map(str, differing[:20]))


@pytest.mark.parametrize("version", ["1", "2"])
def test_we_read_and_write_mooncake(version, start_peer, mooncake_python):
    ours, theirs = start_peer(env={"MC_TCP_PROTO": version}), start_peer(mooncake_python)
    for memory, expected in exchange(ours, theirs):
        assert np.array_equal(memory, expected)


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("pooled", ["0", "1"])
def test_mooncake_reads_and_writes_us(version, pooled, start_peer, mooncake_python, capfd):
    env = {
        "MC_TCP_PROTO": version,
        "MC_TCP_ENABLE_CONNECTION_POOL": pooled,
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    }
    # Forced to version 1 with no pool, it closes each socket before its user can be told.
    trust = {"KVFERRY_TRUSTED_NETWORKS": HOST} if (version, pooled) == ("1", "0") else {}
    peers = start_peer(mooncake_python, env=env), start_peer(env=trust)
    for memory, expected in exchange(*peers, lambda: capfd.readouterr().err):
        if version == "1":
            # Mooncake does not wait for its version 1 writes to land.
            eventually(partial(np.array_equal, memory, expected))
        assert np.array_equal(memory, expected)


def test_mooncake_probes_notifies_and_looks_us_up(engine, start_peer, mooncake_python):
    theirs, memory = start_peer(mooncake_python), np.zeros(8, np.uint8)
    region = engine.register(memory)
    assert theirs.call("send_probe", engine.name) == 0
    assert theirs.call("get_first_buffer_address", engine.name) == region.address
    assert theirs.call("transfer_sync_write", engine.name, theirs.base, region.address, 9) == -1
    theirs.run("from mooncake.engine import TransferNotify, Write")
    one = f"{engine.name!r}, base, {region.address}, 8, Write, TransferNotify('kv', 'd\xf6ne')"
    assert theirs.eval(f"engine.transfer_sync({one})") == 0
    assert engine.notifications() == [kvferry.Notification(name="kv", message="d\xf6ne")]


def test_mooncake_reaches_more_regions_than_a_descriptor_holds(compat, start_peer, mooncake_python):
    theirs, memory = start_peer(mooncake_python), noise(100_000)
    starts = np.arange(len(memory)) + address(memory)
    assert compat.batch_register_memory(starts, [1] * len(memory)) == 0
    name = f"{HOST}:{compat.get_rpc_port()}"
    assert theirs.call("transfer_sync_read", name, theirs.base, int(starts[-1]), 1) == 0
    assert theirs.memory[0] == memory[-1]


def test_requests_of_both_versions_may_be_pipelined(peer):
    with wire.connect_data(peer.port) as connection:
        connection.sendall(
            b"".join(wire.head(wire.WRITE_V1, peer.base + at, 1) + bytes([at]) for at in range(100))
            + wire.head(wire.WRITE, peer.base + 100, 1)
            + b"\x64"
            + wire.head(wire.READ_V1, peer.base, 101)
            + wire.head(wire.READ, peer.base + 1, 1)
        )
        expected = wire.OK + bytes(range(101)) + wire.OK + b"\1"
        assert wire.receive(connection, len(expected)) == expected


@pytest.mark.parametrize("request_count_max", [None, 1])
def test_version_1_write_has_landed_when_it_returns(engine, request_count_max):
    data, back = noise(40 * KIB), np.zeros(40 * KIB, np.uint8)
    blocks = [(at, at, KIB) for at in range(0, len(data), KIB)]
    with MockTarget(version=1, request_count_max=request_count_max, pause=0.002) as target:
        engine.write(target.name, data, target.BASE, blocks)
        assert target.memory[: len(data)] == data.tobytes()
        engine.read(target.name, back, target.BASE, blocks)
        assert np.array_equal(back, data)
        assert set(target.opcodes) == {wire.READ_V1, wire.WRITE_V1}


def test_version_1_target_that_serves_nothing_gives_no_success(engine):
    with MockTarget(version=1, request_count_max=0) as target:
        for _ in range(50):
            with pytest.raises(kvferry.UnreachableError, match="closed the connection at once"):
                engine.write(target.name, b"x", target.BASE)


def test_long_batch_to_a_slow_target_succeeds(engine):
    data = noise(3000)
    with MockTarget(pause=0.0005) as target:
        engine.write(target.name, data, target.BASE, [(at, at, 1) for at in range(len(data))])
        assert target.memory[: len(data)] == data.tobytes()


def test_connection_that_the_peer_closed_costs_no_transfer(engine):
    with MockTarget() as target:
        for data in b"first", b"again":
            engine.write(target.name, data, target.BASE)
            assert target.memory[:5] == data
            target.hang_up()


ASCEND_SEGMENT = {
    "protocol": "ascend",
    "devices": [],
    "buffers": [{"name": "npu:0", "addr": 1 << 44, "length": 4096, "device_id": -1}],
    "rank_info": {"hostIp": "127.0.0.1", "endpoints": ["127.0.0.1:20000"]},
    "tcp_data_port": 0,
}


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"protocol": "rdma"}, kvferry.UnsupportedError, "MC_FORCE_TCP"),
        (ASCEND_SEGMENT, kvferry.UnsupportedError, "both ends must run kvferry"),
        ({"protocol": ["tcp"]}, kvferry.ProtocolError, "unusable"),
        ({"tcp_data_port": 70000}, kvferry.ProtocolError, "70000"),
        ({"tcp_data_port": 1}, kvferry.UnreachableError, "data port"),
        ({"buffers": [{"addr": -1}]}, kvferry.ProtocolError, "-1"),
    ],
)
def test_unusable_descriptor_is_explained(engine, fields, error, cause):
    with MockTarget(descriptor=fields) as target, pytest.raises(error, match=cause):
        engine.write(target.name, b"x", target.BASE)
