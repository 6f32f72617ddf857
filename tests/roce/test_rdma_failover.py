"""Links that fail and return, and peers that restart."""

import time

import numpy as np
import pytest
from links import (
    OURS,
    THEIRS,
    await_traffic,
    carried,
    nics,
    once_connected,
    sent,
    set_links,
    switch_changed,
    write_while_losing,
)

import kvferry
from peers import HOST, KIB, MIB, address, eventually
from services import free_port


@pytest.mark.parametrize("link", [OURS[0], THEIRS[1]])
def test_transfer_outlives_a_link_and_the_rail_returns(engine, memory, peer, link, capfd):
    with carried(len(memory), OURS):
        assert write_while_losing([link], engine, memory, peer) == "rdma"
    assert "lost the rail" in capfd.readouterr().err
    eventually(lambda: any(row.retries and row.path == "rdma" for row in engine.traffic()))

    set_links("up", link)
    # The link that sends is the one whose counter shows the payload.
    move, before = engine.write if link in OURS else engine.read, sent(link)
    eventually(lambda: move(peer.name, memory[:MIB], peer.base) and sent(link) > before + MIB // 4)


def test_with_no_rail_left_tcp_takes_over_until_one_returns(start_rdma, memory, peer, capfd):
    engine = start_rdma()
    write_while_losing(THEIRS, engine, memory, peer)
    assert engine.write(peer.name, memory[:KIB], peer.base) == "tcp"
    assert "RDMA: no RDMA rail works" in capfd.readouterr().err
    set_links("up", THEIRS[0])
    with carried(KIB, OURS):
        eventually(lambda: engine.write(peer.name, memory[:KIB], peer.base) == "rdma", pause=0.1)


def test_stuck_transfer_sleeps_and_is_drained_at_its_deadline(
    start_rdma, memory, peer, monkeypatch
):
    monkeypatch.setenv("KVFERRY_RDMA_RETRIES", "7")
    engine, peer.memory[:] = start_rdma(links=OURS[:1], timeout=6), 0
    once_connected(lambda: engine.write(peer.name, memory[:KIB], peer.base))
    set_links("down", *THEIRS)
    memory[:], before = 7, time.thread_time()
    with pytest.raises(kvferry.TimedOutError):
        engine.write(peer.name, memory[:KIB], peer.base)
    assert time.thread_time() - before < 0.5
    set_links("up", *THEIRS)
    # A queue pair that lived on would deliver its write now.
    time.sleep(1.5)
    assert not peer.memory.any()


def test_rails_that_open_but_drop_payload_give_way_to_tcp(start_rdma, memory, peer, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    engine, memory[:], peer.memory[:] = start_rdma(links=OURS[:1]), 7, 0
    with switch_changed("ip link set {} mtu 1500", "ip link set {} mtu 9000"):
        assert engine.write(peer.name, memory[: 16 * KIB], peer.base) == "tcp"
        before = sum(map(sent, OURS))
        for _ in range(20):
            time.sleep(0.1)
            engine.write(peer.name, memory[: 16 * KIB], peer.base)
        assert sum(map(sent, OURS)) < before + 16 * KIB, "it keeps trying those rails"
    assert peer.memory[: 16 * KIB].all()


def test_held_up_packet_does_not_land_after_success(start_rdma, memory, peer, monkeypatch):
    monkeypatch.setenv("KVFERRY_SAME_HOST", "0")
    engine, memory[:] = start_rdma(links=OURS[:1]), 7
    engine.write(peer.name, memory[:KIB], peer.base)
    with switch_changed("tc qdisc add dev {} root netem delay 3s", "tc qdisc del dev {} root"):
        begun, due = await_traffic(OURS[:1], KIB), time.monotonic() + 3
        transfer = engine.start_write(peer.name, memory[:KIB], peer.base)
        begun()
        set_links("down", OURS[0])
        transfer.wait()
        peer.memory[:KIB] = 0
        assert transfer.path == "tcp" and time.monotonic() < due
        time.sleep(due + 1 - time.monotonic())
    assert not peer.memory[:KIB].any()


def test_restarted_peer_is_reconnected(engine, memory, start_engine):
    name, theirs = f"{HOST}:{free_port()}", np.zeros(64 * KIB, np.uint8)
    for turn in range(3):
        memory[:] = turn + 1
        with start_engine(name, protocol="rdma", devices=nics(THEIRS)) as target:
            target.register(theirs)
            with carried(len(theirs), OURS):
                assert engine.write(name, memory[: len(theirs)], address(theirs)) == "rdma"
            assert (theirs == turn + 1).all()
    with pytest.raises(kvferry.UnreachableError):
        engine.write(name, memory[:KIB], address(theirs))
