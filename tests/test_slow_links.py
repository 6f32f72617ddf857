"""A transfer that moves is slow, and not dead. One that trickles is dead."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, MIB, noise


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "hush")
    monkeypatch.setenv("KVFERRY_TRUSTED_NETWORKS", HOST)
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")


class Trickler(wire.MockTarget):
    def _data(self, connection):
        self.connections.append(connection)
        connection.sendall(wire.OK)
        while True:
            connection.sendall(b"x")
            time.sleep(0.5)


def trickle_at(peer):
    """Returns when the peer has closed the connection."""
    with wire.connect_data(peer.port) as connection, contextlib.suppress(OSError):
        connection.sendall(wire.head(wire.WRITE, peer.base, MIB))
        for _ in range(100):
            connection.sendall(b"x")
            time.sleep(0.5)
        pytest.fail("the connection is still open")


def test_default_deadline_counts_from_the_last_progress(network, start_peer_on, start_peer, engine):
    """Each case takes over 30 s, so they run side by side."""
    moves = {
        64 * MIB: "engine.transfer_sync_write({name}, base, {base}, 64 << 20)",
        48 * MIB: "engine.transfer_sync_read({name}, base, {base}, 48 << 20)",
        # More than a peer has lanes, so that the last wait for over 30 s.
        50 * MIB: "engine.get_batch_transfer_status([engine.batch_transfer_async_write({name}, "
        "[base + at], [{base} + at], [512 << 10]) for at in range(0, 50 << 20, 512 << 10)])",
    }
    pairs = {}
    for nbytes, move in moves.items():
        here, there = network.add_host(), network.add_host()
        here.limit("10mbit")
        initiator, target = pairs[nbytes] = start_peer_on(here), start_peer_on(there)
        (target if "read" in move else initiator).memory[:nbytes] = noise(nbytes)
        initiator.start("result = " + move.format(name=repr(target.name), base=target.base))

    frozen, patient = start_peer(), start_peer()
    engine.read(frozen.name, bytearray(1), frozen.base)
    frozen.freeze()
    with Trickler() as trickler, ThreadPoolExecutor() as threads:
        trickling = threads.submit(trickle_at, patient)
        doomed = [engine.start_write(frozen.name, bytes(8 * MIB), frozen.base)]
        doomed.append(engine.start_read(trickler.name, bytearray(MIB), trickler.BASE))
        for transfer in doomed:
            with pytest.raises(kvferry.TimedOutError, match="no progress for 30s"):
                transfer.wait()
        trickling.result()

    for nbytes, (initiator, target) in pairs.items():
        assert initiator.result() == 0, moves[nbytes]
        assert target.memory[0] and np.array_equal(initiator.memory, target.memory)


def test_timeout_that_is_set_limits_a_transfer_that_moves(network, start_peer_on, start_engine):
    here, there = network.add_host(), network.add_host()
    here.limit("10mbit")
    target = start_peer_on(there)
    with here.entered(), pytest.raises(kvferry.TimedOutError, match=r"after 2\.0s"):
        start_engine(here.address, timeout=2).write(target.name, noise(8 * MIB), target.base)
    assert target.memory.any()
