"""Checks the link between two NPUs, and times it. scripts/device-check runs this on two hosts.

Usage: HOST:PORT [PEER:PORT]. The end with no peer waits for the other, and has a store's master at
its next port. NPU_INDEX chooses the NPU.
"""

import os
import sys
import time

import numpy as np

import cards
import kvferry
from mooncake.engine import InnerTransferEngine
from mooncake.store import MooncakeDistributedStore
from peers import KIB, MIB, address, noise

LEN = 128 * MIB
WAIT_SECONDS = 400


def next_port(name):
    host, _, port = name.rpartition(":")
    return f"{host}:{int(port) + 1}"


def serve(engine):
    with (
        kvferry.Master(next_port(engine.name)) as master,
        kvferry.Store(master.address, segment=2 * LEN, engine=engine),
    ):
        print(f"waiting at {engine.name}", flush=True)
        assert engine.notifications(timeout=WAIT_SECONDS)


def check(engine, card, start, peer):
    native, back = engine._native, np.zeros(LEN, np.uint8)
    theirs = native.first_region(peer)

    def check_round_trip(what, write, read):
        data = noise(LEN, len(what))
        card.copy(start, address(data), LEN, True)
        write()
        back[:] = 0
        card.copy(start, address(back), LEN, True)
        began = time.perf_counter()
        read()
        rate = LEN / (time.perf_counter() - began) / 1e9
        card.copy(address(back), start, LEN, False)
        paths = {row.path for row in engine.traffic()}
        print(f"{what}: read at {rate:.2f} GB/s; the paths so far are {sorted(paths)}")
        assert np.array_equal(back, data) and paths <= {"hccs", "npu-roce"}

    for size in LEN, 128 * KIB, 4 * KIB:
        offsets = np.arange(0, LEN, size)
        blocks = kvferry._native.Blocks(
            start + offsets, theirs + offsets[::-1], [size] * len(offsets)
        )
        write, read = (kvferry._native.Prepared(peer, it, blocks) for it in (True, False))
        moves = (lambda it=it: native.run(it) for it in (write, read))
        check_round_trip(f"blocks of {size} bytes", *moves)
    store, settings = MooncakeDistributedStore(), ("P2PHANDSHAKE", 0, MIB, "ascend", "")
    shared = InnerTransferEngine(native)
    assert store.setup(engine.name, *settings, next_port(peer), shared) == 0
    put, get = (lambda it=it: it("key", start, LEN) for it in (store.put_from, store.get_into))
    check_round_trip("a store's object", put, get)
    store.close()
    engine.notify(peer, "check", "done")


def main(name, *rest):
    card = cards.Npu(int(os.environ.get("NPU_INDEX", 0)))
    with kvferry.Engine(name, protocol="ascend") as engine:
        start = card.allocate(LEN)
        engine._native.register([start], [LEN], "*")
        check(engine, card, start, *rest) if rest else serve(engine)
    card.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
