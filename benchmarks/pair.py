"""An initiator in this process, and its target in a second one."""

import multiprocessing
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
from workloads import ENGINES, Call, digest, random_pool, require, scatter


class Case(NamedTuple):
    call: Call
    here: list[int]
    there: list[int]


def serve(kind: str, pipe: Connection) -> None:
    pool = random_pool(1)
    engine = ENGINES[kind](pool, "target")
    pipe.send((engine.name(), pool.ctypes.data))
    with suppress(EOFError):
        while True:
            pipe.send(digest(pool, *pipe.recv()))


def start_target(kind: str) -> Connection:
    pipe, far_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=serve, args=[kind, far_end], daemon=True).start()
    far_end.close()
    return pipe


class Pair:
    def __init__(self, kind: str, target: Connection) -> None:
        self.pipe = target
        self.rng, self.pool = np.random.default_rng(0), random_pool(2)
        self.engine = ENGINES[kind](self.pool, "initiator")
        self.name, self.base = self.pipe.recv()
        self.engine.connect(self.name)

    def case(self, verb: str, size: int, count: int) -> Case:
        here, there = scatter(self.rng, size, count), scatter(self.rng, size, count)
        local, remote = (
            [self.pool.ctypes.data + at for at in here],
            [self.base + at for at in there],
        )
        return Case(self.engine.prepare(verb, local, remote, size), here, there)

    def check(self, case: Case, size: int) -> None:
        """Runs `case` on changed bytes, so that a transfer that moves nothing is noticed."""
        self.pool[::509] += 1
        require(case.call(), "the transfer succeeds")
        self.pipe.send((case.there, size))
        require(digest(self.pool, case.here, size) == self.pipe.recv(), "the bytes arrive")
