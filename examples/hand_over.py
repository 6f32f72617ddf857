"""A prefill process hands the pages of one request to a decode process."""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np

import kvferry

PAGE_COUNT, PAGE_LEN = 64, 32 << 10


def prefill(pipe: Connection) -> None:
    cache = np.full((PAGE_COUNT, PAGE_LEN), 7, np.uint8)
    peer, address, free_pages = pipe.recv()
    blocks = [(at * PAGE_LEN, page * PAGE_LEN, PAGE_LEN) for at, page in enumerate(free_pages)]
    with kvferry.Engine("127.0.0.1") as engine:
        engine.write(peer, cache, address, blocks)
    pipe.send("done")


def decode(pipe: Connection) -> None:
    cache = np.zeros((PAGE_COUNT, PAGE_LEN), np.uint8)
    with kvferry.Engine("127.0.0.1") as engine, engine.register(cache) as region:
        pipe.send((engine.name, region.address, [40, 3, 17]))
        pipe.recv()
    print("filled pages:", np.flatnonzero(cache.all(axis=1)))


if __name__ == "__main__":
    near_end, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=prefill, args=[far_end]).start()
    decode(near_end)
