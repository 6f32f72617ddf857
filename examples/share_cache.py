"""One process computes a prompt's blocks, and another finds them in the pool."""

import multiprocessing

import numpy as np

import kvferry

KEYS, BLOCK_LEN = ["system-prompt", "question", "answer"], 2 << 20


def first_server(master: str) -> None:
    with kvferry.Store(master) as store:
        store.put_many(KEYS[:2], list(np.full((2, BLOCK_LEN), 7, np.uint8)))


if __name__ == "__main__":
    # With no address, it runs a master and lends it memory.
    with kvferry.Store(segment="64MB") as store:
        other = multiprocessing.get_context("spawn").Process(
            target=first_server, args=[store.master]
        )
        other.start()
        other.join()
        cache = np.zeros((len(KEYS), BLOCK_LEN), np.uint8)
        print("bytes found:", store.get_many_into(KEYS, list(cache)))
