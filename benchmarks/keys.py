"""The master's memory and the time of a lookup, at 1, 2 and 10 million keys."""

import mmap
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from pool import free_port, start_pool
from store_workloads import median_seconds
from workloads import HOST, MIB, require

from mooncake.store import MooncakeDistributedStore

KEY_LEN, BATCH = 100, 10_000


def key(number: int) -> str:
    return f"{number:0{KEY_LEN}}"


def time_lookups_in_listing(store: MooncakeDistributedStore, port: int, count: int) -> None:
    code = "import sys, urllib.request as it; print(it.urlopen(sys.argv[1]).read().count(10))"
    command = [sys.executable, "-c", code, f"http://{HOST}:{port}/get_all_keys"]
    times = []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as listing:
        while listing.poll() is None:
            start = time.perf_counter()
            require(store.is_exist(key(0)) == 1, "the key exists")
            times.append(time.perf_counter() - start)
        require(int(listing.communicate()[0]) == count, "all keys are listed")
    print(f"    listing them takes {sum(times):.1f} s, and a lookup meanwhile", end=" ")
    print(f"{1e3 * np.percentile(times, 99):.2f} ms at 99%, and {1e3 * max(times):.1f} ms at most")


def main() -> None:
    value, port = np.ones(8, np.uint8), free_port()
    # An object takes at least the space of its key.
    with start_pool(2048 * MIB, "--default_kv_lease_ttl=1h", f"--metrics_port={port}") as (
        store,
        master,
    ):

        def resident() -> int:
            return int(Path(f"/proc/{master}/statm").read_text().split()[1]) * mmap.PAGESIZE

        def batches(start: int, end: int) -> list[range]:
            return [range(first, first + BATCH) for first in range(start, end, BATCH)]

        empty, stored = resident(), 0
        for count in 1_000_000, 2_000_000, 10_000_000:
            for numbers in batches(stored, count):
                keys = list(map(key, numbers))
                codes = store.batch_put_from(keys, [value.ctypes.data] * BATCH, [8] * BATCH)
                require(not any(codes), "the puts succeed")
            stored, overhead = count, (resident() - empty) / count - KEY_LEN
            cases = [[key(random.randrange(count)) for _ in range(1024)] for _ in range(100)]
            seconds = median_seconds(lambda keys: set(store.batch_is_exist(keys)) == {1}, cases)
            print(f"{count:>10} keys: {overhead:.0f} B each beyond the text", end=", ")
            print(f"{seconds * 1e6:.0f} us to look up 1,024 at random")
            if count == 2_000_000:
                time_lookups_in_listing(store, port, count)
        for numbers in batches(0, stored):
            store.batch_is_exist(list(map(key, numbers)))
        print(f"with all of them leased: {(resident() - empty) / stored - KEY_LEN:.0f} B each")


if __name__ == "__main__":
    main()
