"""The workloads, and the engines that run them."""

import os
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 1 << 10, 1 << 20
# The address of this process, and that of the target or the master. `compare.py --link` sets them.
HOST = os.environ.get("BENCHMARK_HOST", "127.0.0.1")
SERVER_HOST = os.environ.get("BENCHMARK_SERVER_HOST", HOST)
POOL_LEN = 512 * MIB  # well past the last-level cache

# The size of a block, and the blocks in one call. 1152 B is one DeepSeek MLA token of one layer;
# 32 KiB is one 16-token page of keys or values of one Llama-3-8B layer.
WORKLOADS = {
    "4KiB": (4 * KIB, 1),
    "tokens": (1152, 2048),
    "pages": (32 * KIB, 1024),
    "bulk": (128 * MIB, 1),
}

# One key is 16 tokens of Llama-3-8B, as 64 pages.
PAGE, PAGES_PER_KEY, KEYS_PER_CALL = 32 * KIB, 64, 16
CALL_LEN = PAGE * PAGES_PER_KEY * KEYS_PER_CALL
# The bytes of one call of each row.
STORE_ROWS = {
    **dict.fromkeys(["put blocks", "get blocks", "put, full"], CALL_LEN),
    **dict.fromkeys(["put 4KiB", "get 4KiB", "exists 1024"], 0),
}

Pool = NDArray[np.uint8]
Call = Callable[[], bool]


def random_pool(seed: int) -> Pool:
    return np.random.default_rng(seed).integers(0, 1 << 63, POOL_LEN // 8).view(np.uint8)


def scatter(rng: np.random.Generator, size: int, count: int) -> list[int]:
    """The offsets of distinct blocks, as a paged allocator hands them out."""
    return [int(at) * size for at in rng.choice(POOL_LEN // size, count, replace=False)]


def digest(pool: Pool, offsets: list[int], size: int) -> int:
    crc = 0
    for offset in offsets:
        crc = zlib.crc32(pool[offset : offset + size].data, crc)
    return crc


def require(holds: bool, what: str) -> None:
    if not holds:
        raise SystemExit(f"check failed: {what}")


class Mooncake:
    """Whatever this interpreter imports as `mooncake.engine`."""

    def __init__(self, pool: Pool, _role: str) -> None:
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        require(self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0, "initialize")
        require(self.engine.register_memory(pool.ctypes.data, POOL_LEN) == 0, "register_memory")

    def name(self) -> str:
        return f"{HOST}:{self.engine.get_rpc_port()}"

    def connect(self, name: str) -> None:
        self.peer = name

    def prepare(self, verb: str, here: list[int], there: list[int], size: int) -> Call:
        transfer, sizes = getattr(self.engine, f"batch_transfer_sync_{verb}"), [size] * len(here)
        return lambda: bool(transfer(self.peer, here, there, sizes) == 0)


class Nixl:
    """NIXL over UCX at its best: each transfer is prepared before the clock starts."""

    def __init__(self, pool: Pool, role: str) -> None:
        from nixl import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=role == "target", backends=["UCX"])
        self.agent: Any = nixl_agent(role, config)
        self.agent.register_memory([(pool.ctypes.data, POOL_LEN, 0, "")], "DRAM")

    def name(self) -> str:
        return str(self.agent.get_agent_metadata().hex())

    def connect(self, name: str) -> None:
        self.peer = self.agent.add_remote_agent(bytes.fromhex(name))

    def prepare(self, verb: str, here: list[int], there: list[int], size: int) -> Call:
        sides = [[(start, size, 0) for start in side] for side in (here, there)]
        descriptors = [self.agent.get_xfer_descs(side, "DRAM") for side in sides]
        handle = self.agent.initialize_xfer(verb.upper(), *descriptors, self.peer)

        def transfer() -> bool:
            state: str = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            return state == "DONE"

        return transfer


ENGINES: dict[str, type[Mooncake | Nixl]] = {"mooncake": Mooncake, "nixl": Nixl}
