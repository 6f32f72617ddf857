"""A write that has failed does not land afterwards, although its reset is lost."""

import threading
import time

import numpy as np
import pytest

import kvferry
from devices import TCP_ONLY
from peers import KIB, MIB, eventually, noise

RESETS = "tcp flags & rst != 0"
LEN = 32 * KIB


@pytest.fixture
def hosts(network, monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "hush")
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    return network.add_host(), network.add_host()


@pytest.fixture
def start_pair(hosts, start_peer_on, start_engine):
    """An engine of this process and a peer, each on a host of its own, and connected."""
    here, there = hosts

    def start(**options):
        target = start_peer_on(there)
        engine = start_engine(here.address, **options)
        engine.write(target.name, b"\0", target.base)
        return engine, target

    with here.entered():
        yield start


def await_sessions(engine, target):
    """Returns once the target has had time to serve whatever its sockets hold."""
    engine.read(target.name, bytearray(1), target.base)
    time.sleep(0.3)


@pytest.mark.parametrize("end", ["timeout", "cancel", "close"])
def test_write_that_failed_at_a_paused_target_never_lands(hosts, start_pair, start_engine, end):
    engine, target = start_pair(timeout=0.5 if end == "timeout" else None)
    hosts[0].drop(RESETS)
    target.freeze()
    write = engine.start_write(target.name, noise(LEN), target.base)
    time.sleep(0.1)
    if end != "timeout":
        (write.cancel if end == "cancel" else engine.close)()
    with pytest.raises((kvferry.TimedOutError, kvferry.CancelledError)):
        write.wait()
    # What the target's application, or a peer of its host, would now put there.
    target.memory[:LEN] = 255
    target.thaw()
    await_sessions(start_engine(hosts[0].address), target)
    assert (target.memory[:LEN] == 255).all()


def test_cancelled_write_on_a_slow_link_stops_landing_at_once(hosts, start_pair):
    engine, target = start_pair()
    hosts[0].limit("10mbit", queue="500ms")
    hosts[0].drop(RESETS)
    write = engine.start_write(target.name, noise(4 * MIB), target.base)
    eventually(lambda: target.memory[MIB])
    write.cancel()
    target.memory[:] = 0
    await_sessions(engine, target)
    assert not target.memory.any()


def test_write_that_is_cut_off_does_not_land_over_its_retry(hosts, start_pair, start_peer_on):
    engine, target = start_pair(timeout=1)
    neighbour = start_peer_on(hosts[1])
    hosts[0].drop(RESETS)
    target.freeze()
    with pytest.raises(kvferry.TimedOutError):
        engine.write(target.name, noise(LEN), target.base)
    neighbour.memory[:LEN] = 255
    neighbour.start(f"result = engine.transfer_sync_write({target.name!r}, base, {target.base}, 8)")
    target.thaw()
    assert neighbour.result() == 0
    await_sessions(engine, target)
    assert list(target.memory[:9]) == [255] * 8 + [0]


@pytest.mark.parametrize("nbytes", [LEN, 32 * MIB])
def test_write_outlasts_a_pause_that_is_longer_than_its_term(start_pair, nbytes):
    (engine, target), data = start_pair(), noise(nbytes)
    target.freeze()
    threading.Timer(2.5, target.thaw).start()
    engine.write(target.name, data, target.base)
    assert np.array_equal(target.memory[:nbytes], data)


@pytest.mark.parametrize("vendor", ["cuda"])
def test_write_into_a_paused_targets_device_never_lands(
    hosts, start_engine, start_device_peer, vendor
):
    with hosts[1].entered():
        target = start_device_peer(vendor, host=hosts[1].address, env=TCP_ONLY)
    target.put(target.device, np.zeros(LEN))
    with hosts[0].entered():
        engine = start_engine(hosts[0].address, timeout=0.5)
        engine.read(target.name, bytearray(1), target.base)
        hosts[0].drop(RESETS)
        target.freeze()
        with pytest.raises(kvferry.TimedOutError):
            engine.write(target.name, noise(LEN), target.device)
        target.thaw()
        await_sessions(engine, target)
    assert not target.get(target.device, LEN).any()
