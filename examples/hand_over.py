"""A prefill process hands the pages of one request to a decode process."""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np

import kvferry

LAYER_COUNT = 4
# Keys and values, pages, the tokens of a page, heads, and the length of a head.
SHAPE = 2, 64, 16, 8, 128


def prefill(pipe: Connection) -> None:
    layers = [np.ones(SHAPE, np.float16) for _ in range(LAYER_COUNT)]
    with kvferry.Engine("127.0.0.1") as engine, engine.register_cache(layers, page_axis=1) as cache:
        decode_layout, free_pages = pipe.recv()
        cache.write(decode_layout, [0, 1, 2], free_pages, notify="request-1")


def decode(pipe: Connection) -> None:
    layers = [np.zeros(SHAPE, np.float16) for _ in range(LAYER_COUNT)]
    with kvferry.Engine("127.0.0.1") as engine, engine.register_cache(layers, page_axis=1) as cache:
        pipe.send((cache.layout, [40, 3, 17]))
        engine.notifications(timeout=30)
    print("filled pages:", np.flatnonzero(np.all(layers, axis=(0, 1, 3, 4, 5))))


if __name__ == "__main__":
    near_end, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=prefill, args=[far_end]).start()
    decode(near_end)
