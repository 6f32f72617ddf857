"""Against Mooncake's own wheel, with RDMA as its only transport."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from links import OURS, THEIRS, carried, nics, set_links, write_while_losing

import kvferry
from peers import HOST, KIB, MIB, Peer, address, build_library, noise, scatter
from services import Http, free_port

SIZE, COUNT = 4 * KIB + 8, 300


@pytest.fixture(scope="module")
def start_mooncake(tmp_path_factory):
    library = build_library(Path(__file__).with_name("fewer_retries.c"), tmp_path_factory)
    env = {"LD_PRELOAD": str(library), "MC_TCP_BIND_ADDRESS": HOST}
    python, transport = os.environ["MOONCAKE_PYTHON"], ("rdma", nics(THEIRS))
    with ExitStack() as stack:

        def start(pair_count=2, **options):
            settings = env | {"MC_NUM_QP_PER_EP": str(pair_count)}
            peer = Peer(python, nbytes=16 * MIB, env=settings, transport=transport, **options)
            stack.callback(peer.kill)
            return peer

        yield start


@pytest.fixture(scope="module")
def mooncake(start_mooncake):
    return start_mooncake()


@pytest.mark.parametrize("initiator", ["kvferry", "mooncake"])
@pytest.mark.parametrize("verb", ["write", "read"])
def test_scattered_blocks_arrive(engine, memory, mooncake, initiator, verb):
    here, here_bytes = scatter(len(memory), SIZE, COUNT, 1)
    there, there_bytes = scatter(len(memory), SIZE, COUNT, 2)
    is_outward = (initiator == "kvferry") == (verb == "write")
    source, destination = (memory, mooncake.memory)[:: 1 if is_outward else -1]
    source[:], destination[:] = noise(len(memory)), 0
    with carried(SIZE * COUNT, OURS if is_outward else THEIRS):
        if initiator == "kvferry":
            blocks = [(int(a), int(b), SIZE) for a, b in zip(here, there, strict=True)]
            assert getattr(engine, verb)(mooncake.name, memory, mooncake.base, blocks) == "rdma"
        else:
            ends = (there + mooncake.base).tolist(), (here + address(memory)).tolist()
            call = f"batch_transfer_sync_{verb}"
            assert mooncake.call(call, engine.name, *ends, [SIZE] * COUNT) == 0
    assert np.array_equal(memory[here_bytes], mooncake.memory[there_bytes])
    assert np.count_nonzero(destination) == SIZE * COUNT


def test_regions_that_mooncake_adds_or_lacks(engine, memory, mooncake):
    memory[:KIB] = 7
    engine.write(mooncake.name, memory[:KIB], mooncake.base)
    late = mooncake.run(f"""
        late = ctypes.create_string_buffer({KIB})
        result = ctypes.addressof(late)
    """)
    with pytest.raises(kvferry.RefusedError):
        engine.write(mooncake.name, memory[:KIB], late)
    assert mooncake.call("register_memory", late, KIB) == 0
    engine.write(mooncake.name, memory[:KIB], late)
    assert mooncake.eval("set(late.raw) == {7}")


def test_mooncake_reconnects_to_a_restarted_engine(start_rdma, memory, mooncake):
    name = f"{HOST}:{free_port()}"
    for turn in 1, 2:
        mooncake.memory[:KIB] = turn
        with start_rdma(name), carried(KIB, THEIRS):
            write = "transfer_sync_write", name, mooncake.base, address(memory), KIB
            assert mooncake.call(*write) == 0 and (memory[:KIB] == turn).all()


def test_restarted_mooncake_is_reconnected(start_service, start_rdma, start_mooncake, memory):
    service = start_service(Http)
    engine = start_rdma("ours", metadata=service.url)
    # Neither has the usual number of queue pairs.
    for turn in 1, 3:
        memory[:KIB], mooncake = turn, start_mooncake(turn, host="theirs", metadata=service.url)
        with carried(KIB, OURS):
            engine.write("theirs", memory[:KIB], mooncake.base)
        assert (mooncake.memory[:KIB] == turn).all()
        mooncake.run("del engine")
        mooncake.kill()


def test_write_to_mooncake_outlives_a_link_but_not_all(engine, memory, mooncake, capfd):
    with carried(len(memory), OURS):
        assert write_while_losing([OURS[1]], engine, memory, mooncake) == "rdma"
    assert "lost the rail" in capfd.readouterr().err
    set_links("down", OURS[0])
    with pytest.raises(kvferry.UnreachableError, match="no RDMA rail works"):
        engine.write(mooncake.name, memory[:KIB], mooncake.base)
