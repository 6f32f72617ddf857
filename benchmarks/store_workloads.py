"""What is timed on a store."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TypeVar

import numpy as np
from pool import join
from workloads import (
    KEYS_PER_CALL,
    KIB,
    PAGE,
    PAGES_PER_KEY,
    digest,
    random_pool,
    require,
    scatter,
)

Case = TypeVar("Case")


def median_seconds(call: Callable[[Case], bool], cases: Iterable[Case]) -> float:
    times = []
    for case in cases:
        start = time.perf_counter()
        succeeded = call(case)
        times.append(time.perf_counter() - start)
        require(succeeded, "the call succeeds")
    return statistics.median(times)


def measure(master_port: int) -> dict[str, float]:
    rng, memory = np.random.default_rng(0), random_pool(2)
    sizes = [[PAGE] * PAGES_PER_KEY] * KEYS_PER_CALL
    Batch = tuple[list[str], list[list[int]], list[int]]

    def batch(number: int) -> Batch:
        offsets = scatter(rng, PAGE, PAGES_PER_KEY * KEYS_PER_CALL)
        starts = (np.array(offsets) + memory.ctypes.data).reshape(KEYS_PER_CALL, -1).tolist()
        return [f"block-{number}-{key}" for key in range(KEYS_PER_CALL)], starts, offsets

    def put(case: Batch) -> bool:
        # Mooncake refuses puts while it evicts, so they are repeated.
        while -200 in (codes := store.batch_put_from_multi_buffers(case[0], case[1], sizes)):
            pass
        return not any(codes)

    def get(case: Batch) -> bool:
        return min(store.batch_get_into_multi_buffers(case[0], case[1], sizes)) > 0

    with closing(join(master_port, 0)) as store:
        require(store.register_buffer(memory.ctypes.data, memory.nbytes) == 0, "it registers")
        puts, gets = [batch(n) for n in range(32)], [batch(n) for n in range(32)]
        expected = digest(memory, puts[-1][2], PAGE)
        rows = {"put blocks": median_seconds(put, puts), "get blocks": median_seconds(get, gets)}
        require(digest(memory, gets[-1][2], PAGE) == expected, "the bytes come back")

        value, keys = os.urandom(4 * KIB), [f"small-{n}" for n in range(1024)]
        rows["put 4KiB"] = median_seconds(lambda key: store.put(key, value) == 0, keys)
        rows["get 4KiB"] = median_seconds(lambda key: store.get(key) == value, keys)
        rows["exists 1024"] = median_seconds(
            lambda keys: store.batch_is_exist(keys) == [1] * 1024, [keys] * 100
        )
        store.remove_all(force=True)
        median_seconds(put, map(batch, range(32, 96)))
        rows["put, full"] = median_seconds(put, [batch(n) for n in range(96, 128)])
    return rows
