"""Links that fail and return, and peers that restart."""

import numpy as np
import pytest
from links import OURS, THEIRS, carried, nics, sent, set_links, write_while_losing

import kvferry
from peers import HOST, KIB, MIB, address, eventually
from services import free_port


@pytest.mark.parametrize("link", [OURS[0], THEIRS[1]])
def test_transfer_outlives_a_link_and_the_rail_returns(engine, memory, peer, link, capfd):
    with carried(len(memory), OURS):
        assert write_while_losing([link], engine, memory, peer) == "rdma"
    assert "lost the rail" in capfd.readouterr().err

    set_links("up", link)
    # The link that sends is the one whose counter shows the payload.
    move, before = engine.write if link in OURS else engine.read, sent(link)
    eventually(lambda: move(peer.name, memory[:MIB], peer.base) and sent(link) > before + MIB // 4)


def test_with_no_rail_left_tcp_takes_over_until_one_returns(engine, memory, peer, capfd):
    assert write_while_losing(THEIRS, engine, memory, peer) == "tcp"
    assert capfd.readouterr().err.count("is reached by TCP") == 1
    set_links("up", THEIRS[0])
    with carried(KIB, OURS):
        eventually(lambda: engine.write(peer.name, memory[:KIB], peer.base) == "rdma", pause=0.1)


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
