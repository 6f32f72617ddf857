"""What an engine costs when it is idle, has much to keep track of, or is interrupted."""

import mmap
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from numpy.random import default_rng
from pair import Pair, start_target
from workloads import HOST, MIB, random_pool, require, scatter


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def show_time(what: str, call: Callable[[], bool]) -> None:
    start = time.perf_counter()
    require(call(), what)
    print(f"{what}: {(time.perf_counter() - start) * 1e3:.0f} ms")


def interrupt_delay(wait: Callable[[], object], after: float) -> float:
    threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT]).start()
    start = time.perf_counter()
    try:
        wait()
    except KeyboardInterrupt:
        return time.perf_counter() - start - after
    raise SystemExit("the wait was not interrupted")


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = resident_bytes()
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    require(engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0, "initialize")
    print(f"import and start: {(resident_bytes() - before) / MIB:.1f} MiB resident")
    time.sleep(1)
    before_idle = time.process_time()
    time.sleep(5)
    print(f"idle for 5 s: {(time.process_time() - before_idle) * 1e3:.2f} ms of CPU")

    memory, sizes = random_pool(0), [64] * 100_000
    starts = [memory.ctypes.data + at for at in scatter(default_rng(0), 64, len(sizes))]
    show_time("register 100,000 regions", lambda: engine.batch_register_memory(starts, sizes) == 0)
    show_time("unregister them", lambda: engine.batch_unregister_memory(starts) == 0)
    show_time(
        "register them one by one", lambda: not any(engine.register_memory(s, 64) for s in starts)
    )

    with socket.create_server((HOST, 0)) as silent:
        name = f"{HOST}:{silent.getsockname()[1]}"
        delays = [
            interrupt_delay(
                lambda: engine.transfer_sync_read(name, starts[0], 8, 1), 0.1 + at / 400
            )
            for at in range(20)
        ]
    print(f"Ctrl-C in a transfer, worst of {len(delays)}: {max(delays) * 1e3:.0f} ms")

    pair = Pair("mooncake", start_target("mooncake"))
    case = pair.case("write", 256, 1_000_000)
    pair.check(case, 256)
    show_time("write 1,000,000 blocks of 256 B", case.call)


if __name__ == "__main__":
    main()
