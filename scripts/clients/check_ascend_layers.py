"""vLLM-Ascend's store backend, saving and loading layer by layer between two simulated NPUs."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from npu import on_host, on_npu, simulated_npus, stand_in, start_npu
from servers import HOST, START_SECONDS_MAX, only_loopback, pool
from tensors import noise

from devices import SOURCES

BACKENDS = "vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend"
LAYER_COUNT, PART_LEN = 6, 256 << 10
KEYS = [f"block-{number}" for number in range(5)]
# The last key is given up half way.
SAVED = KEYS[:-1]


def layer_contents(layer: int) -> torch.Tensor:
    return noise(len(KEYS) * PART_LEN, layer).view(len(KEYS), PART_LEN)


def ranges(layers: list[torch.Tensor], layer: int, count: int) -> list[list[list[int]]]:
    starts = [[part.data_ptr()] for part in layers[layer][:count]]
    return [starts, [[PART_LEN]] * count, [[layer * PART_LEN]] * count]


def save(backend: Any, layers: list[torch.Tensor]) -> None:
    for keys in KEYS[:2], KEYS[2:]:
        assert not any(backend.batch_put_start(keys, [LAYER_COUNT * PART_LEN] * len(keys)))
    for layer in range(LAYER_COUNT):
        keys = KEYS if layer < LAYER_COUNT // 2 else SAVED
        moved = backend.batch_copy_put(keys, *ranges(layers, layer, len(keys)))
        assert moved == [PART_LEN] * len(keys) and not any(backend.batch_is_readable(KEYS))
    assert not any(backend.batch_revoke(KEYS[-1:]) + backend.batch_commit(SAVED))


def load(backend: Any, layers: list[torch.Tensor], card: Any) -> None:
    scheduler = type(backend)(backend.parallel_config, contribute_memory=False)
    assert scheduler.batch_is_readable(KEYS) == [key in SAVED for key in KEYS]
    assert not any(backend.batch_get_start(SAVED))
    for layer in range(LAYER_COUNT):
        moved = backend.batch_copy_get(SAVED, *ranges(layers, layer, len(SAVED)))
        assert moved == [PART_LEN] * len(SAVED)
        assert torch.equal(on_host(card, layers[layer])[:-1], layer_contents(layer)[:-1])
    assert backend.batch_get_end(SAVED) == 0
    print(f"vLLM-Ascend layer by layer: {len(SAVED) * LAYER_COUNT * PART_LEN:,} bytes")


def run_worker(is_saving: bool) -> None:
    card = start_npu(int(is_saving))
    # These modules only name keys, and import much that needs a real NPU.
    stand_in(f"{BACKENDS}.mooncake_layerwise")
    stand_in(f"{BACKENDS}.layerwise_keys", LayerwiseKeyBuilder=None)
    from vllm.config import ParallelConfig
    from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend import mooncake_backend

    backend = mooncake_backend.MooncakeBackend(ParallelConfig())
    backend.validate_layerwise_support()
    layers = [on_npu(card, layer_contents(layer) * is_saving) for layer in range(LAYER_COUNT)]
    starts, lens = [it.data_ptr() for it in layers], [it.nbytes for it in layers]
    mooncake_backend.global_te.register_buffer(starts, lens)
    if is_saving:
        save(backend, layers)
    else:
        load(backend, layers, card)
    backend.release_for_recovery()
    mooncake_backend.global_te.get_transfer_engine(HOST, None).get_engine()._native.close()
    card.close()


def main(folder: Path) -> None:
    with simulated_npus(folder) as env, pool() as settings:
        # The workers lend nothing, so that the objects outlast the one that saves them.
        (folder / "store.json").write_text(json.dumps(settings | {"protocol": "ascend"}))
        for role in "save", "load":
            command = [str(SOURCES / "on-host"), "0", sys.executable, __file__, role]
            subprocess.run(command, env=env, timeout=START_SECONDS_MAX, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_worker(sys.argv[1] == "save")
    else:
        with tempfile.TemporaryDirectory() as folder, only_loopback():
            main(Path(folder))
