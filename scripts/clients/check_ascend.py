"""vLLM-Ascend's GlobalTE and store backend, between two processes, on host memory."""

import json
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch
from servers import HOST, pool, second_process
from tensors import moved_here, noise

KEY_COUNT, LAYER_COUNT, BLOCK_LEN = 32, 60, 48 << 10
KEYS = [f"block-{number}" for number in range(KEY_COUNT)]
LEN = KEY_COUNT * LAYER_COUNT * BLOCK_LEN


def start(cache: torch.Tensor) -> tuple[Any, list[list[int]], list[list[int]]]:
    """The backend, and where each key's blocks lie: one in each layer."""
    # The real module needs an NPU.
    stand_in: Any = SimpleNamespace(get_global_rank=lambda _: 0)
    sys.modules["vllm_ascend.distributed.parallel_state"] = stand_in
    from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend import mooncake_backend

    backend = mooncake_backend.MooncakeBackend(None)
    backend.register_buffer([cache.data_ptr()], [LEN])
    layers = cache.view(LAYER_COUNT, KEY_COUNT, BLOCK_LEN)
    starts = [[layer[key].data_ptr() for layer in layers] for key in range(KEY_COUNT)]
    return backend, starts, [[BLOCK_LEN] * LAYER_COUNT] * KEY_COUNT


def save(pipe: Connection) -> None:
    cache = noise(LEN)
    backend, starts, lens = start(cache)
    backend.put(KEYS, starts, lens)
    pipe.send((backend.local_seg, cache.data_ptr()))
    pipe.recv()


def load(pipe: Connection) -> None:
    cache = torch.zeros(LEN, dtype=torch.uint8)
    backend, starts, lens = start(cache)
    peer, address = pipe.recv()
    assert backend.exists([*KEYS, "absent"]) == [1] * KEY_COUNT + [0]
    backend.get(KEYS, starts, lens)
    assert torch.equal(cache, noise(LEN)) and moved_here("read") == LEN
    print(f"vLLM-Ascend's store backend: {LEN:,} bytes, all correct")

    from vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine import global_te

    engine, here = global_te.get_transfer_engine(HOST, None), cache.zero_().data_ptr()
    offsets = range(0, LEN, BLOCK_LEN)
    blocks = [here + at for at in offsets], [address + at for at in offsets]
    assert engine.batch_transfer_sync_read(peer, *blocks, [BLOCK_LEN] * len(offsets)) == 0
    assert torch.equal(cache, noise(LEN)) and moved_here("read") == 2 * LEN
    print(f"vLLM-Ascend's GlobalTE: {LEN:,} bytes, all correct")
    pipe.send("read")


def main() -> None:
    with pool() as settings, tempfile.NamedTemporaryFile("w") as file:
        json.dump(settings | {"protocol": "ascend", "global_segment_size": "256MB"}, file)
        file.flush()
        os.environ.update(MOONCAKE_CONFIG_PATH=file.name, VLLM_HOST_IP=HOST, VLLM_PLUGINS="")
        with second_process(save) as pipe:
            load(pipe)


if __name__ == "__main__":
    main()
