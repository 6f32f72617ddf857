"""vLLM-Ascend's prefill/decode connector, store backend and GlobalTE, on two simulated NPUs.

Each process has one engine for all three, as a server has. The NPUs are first on one host, and then
on two.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from npu import HEAD_COUNT, HEAD_LEN, on_host, on_npu, simulated_npus, start_npu, start_vllm
from servers import HOST, START_SECONDS_MAX, eventually, free_port, is_listening, program
from tensors import noise

from devices import SOURCES
from npus import PROBE_LEN

LAYER_COUNT, BLOCK_COUNT, BLOCK_LEN = 6, 32, 128
PREFILLED, DECODED, LOADED = [9, 2, 30, 31, 17], [4, 5, 6, 20, 1], [11, 12, 13, 14, 15]
KEYS = [f"block-{number}" for number in PREFILLED]
SHAPE = BLOCK_COUNT, BLOCK_LEN, HEAD_COUNT, HEAD_LEN
BLOCK_BYTES = BLOCK_LEN * HEAD_COUNT * HEAD_LEN * 2
REQUEST_BYTES = len(PREFILLED) * 2 * LAYER_COUNT * BLOCK_BYTES


def contents(seed: int) -> torch.Tensor:
    return noise(BLOCK_COUNT * BLOCK_BYTES, seed).view(torch.int16).view(SHAPE)


class Server:
    """One rank's caches and connectors."""

    def __init__(self, folder: Path, is_prefill: bool) -> None:
        self.card = start_npu(int(is_prefill))
        role = "kv_producer" if is_prefill else "kv_consumer"
        settings = start_vllm(folder, role, LAYER_COUNT, BLOCK_LEN)
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
        from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
        from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_connector import MooncakeConnector
        from vllm_ascend.distributed.kv_transfer.kv_pool.ascend_store.backend import (
            mooncake_backend,
        )

        names = [f"model.layers.{layer}.self_attn" for layer in range(LAYER_COUNT)]
        spec = FullAttentionSpec(
            block_size=BLOCK_LEN, num_kv_heads=HEAD_COUNT, head_size=HEAD_LEN, dtype=torch.bfloat16
        )
        layout = KVCacheConfig(BLOCK_COUNT, [], [KVCacheGroupSpec(names, spec)])
        self.scheduler, self.worker = (
            MooncakeConnector(settings, role, layout)
            for role in (KVConnectorRole.SCHEDULER, KVConnectorRole.WORKER)
        )
        self.store = mooncake_backend.MooncakeBackend(settings.parallel_config)
        seeds = range(2 * LAYER_COUNT)
        self.tensors = [on_npu(self.card, contents(seed) * is_prefill) for seed in seeds]
        layers = zip(self.tensors[::2], self.tensors[1::2], strict=True)
        self.worker.register_kv_caches(dict(zip(names, layers, strict=True)))

    def step(self) -> None:
        self.worker.bind_connector_metadata(self.scheduler.build_connector_meta(None))
        self.worker.start_load_kv(None)

    def await_request(self) -> None:
        eventually(lambda: any(self.worker.get_finished(set())))

    def parts(self, blocks: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        starts = [[tensor[block].data_ptr() for tensor in self.tensors] for block in blocks]
        return starts, [[BLOCK_BYTES] * len(self.tensors)] * len(blocks)

    def check(self, blocks: list[int]) -> None:
        for seed, tensor in enumerate(self.tensors):
            assert torch.equal(on_host(self.card, tensor)[blocks], contents(seed)[PREFILLED])

    def take_counts(self) -> tuple[dict[str, int], int]:
        """The bytes so far by path, and those that have been staged in this host's memory."""
        by_path: dict[str, int] = {}
        for row in self.worker.connector_worker.engine.get_engine()._native.traffic():
            by_path[row[1]] = by_path.get(row[1], 0) + row[6]
        counts = self.card.counts()
        return by_path, counts["staged_bytes"] - PROBE_LEN * counts["connections"]

    def close(self) -> None:
        self.store.store.close()
        self.worker.connector_worker.engine.get_engine()._native.close()
        self.card.close()


def request(**parameters: Any) -> Any:
    from vllm.v1.request import RequestStatus

    return SimpleNamespace(
        request_id="request",
        kv_transfer_params=parameters,
        prompt_token_ids=[0] * BLOCK_LEN * len(PREFILLED),
        output_token_ids=[0],
        status=RequestStatus.FINISHED_LENGTH_CAPPED,
    )


def prefill(server: Server, pipe: Connection) -> None:
    ours = request(do_remote_decode=True)
    server.scheduler.update_state_after_alloc(ours, None, 0)
    _, parameters = server.scheduler.request_finished_all_groups(ours, (PREFILLED,))
    server.step()
    pipe.send(parameters)
    server.await_request()
    assert server.take_counts() == ({}, 0)

    # By default a put goes to this host, and first to this very process's segment.
    server.store.put(KEYS, *server.parts(PREFILLED))
    pipe.send(server.take_counts())
    before = server.take_counts()
    pipe.recv()
    assert server.take_counts() == before


def decode(server: Server, pipe: Connection, path: str) -> None:
    ours = request(**pipe.recv())
    token_count, _ = server.scheduler.get_num_new_matched_tokens(ours, 0)
    blocks = SimpleNamespace(
        get_unhashed_block_ids_all_groups=lambda: (DECODED,), get_block_ids=lambda: (DECODED,)
    )
    server.scheduler.update_state_after_alloc(ours, blocks, token_count)
    server.step()
    server.await_request()
    server.check(DECODED)
    assert server.take_counts() == ({path: REQUEST_BYTES}, 0)
    print(f"vLLM-Ascend's MooncakeConnector: {REQUEST_BYTES:,} bytes by {path}, none staged")

    put_paths, put_staged = pipe.recv()
    assert server.store.exists([*KEYS, "absent"]) == [1] * len(KEYS) + [0]
    server.store.get(KEYS, *server.parts(LOADED))
    server.check(LOADED)
    by_path, staged = server.take_counts()
    by_path[path] -= REQUEST_BYTES
    # Only a process's own segment is reached through a bounce buffer.
    for paths, count in (put_paths, put_staged), (by_path, staged):
        assert paths.get("npu-roce", 0) + count == sum(paths.values()) == REQUEST_BYTES
    assert by_path["npu-roce"] == put_staged
    print(f"vLLM-Ascend's MooncakeBackend: puts {put_paths}, gets {by_path}")
    pipe.send("done")


def run_server(role: str, fd: str, path: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        server, pipe = Server(Path(folder), role == "prefill"), Connection(int(fd))
        prefill(server, pipe) if role == "prefill" else decode(server, pipe, path)
        server.close()


def run_pair(folder: Path, hosts: tuple[int, int], path: str) -> None:
    port = free_port()
    (folder / "store.json").write_text(
        json.dumps({"metadata_server": "P2PHANDSHAKE", "master_server_address": f"{HOST}:{port}"})
    )
    flags = f"--rpc_address={HOST}", f"--rpc_port={port}", f"--metrics_host={HOST}"
    with (
        simulated_npus(folder) as env,
        program("mooncake_master", *flags, f"--metrics_port={free_port()}") as wait_until,
    ):
        wait_until(lambda: is_listening(port))
        servers = []
        for role, host, pipe in zip(
            ("prefill", "decode"), hosts, multiprocessing.Pipe(), strict=True
        ):
            command = SOURCES / "on-host", host, sys.executable, __file__, role, pipe.fileno(), path
            with pipe:
                servers.append(
                    subprocess.Popen([*map(str, command)], env=env, pass_fds=[pipe.fileno()])
                )
        assert [server.wait(START_SECONDS_MAX) for server in servers] == [0, 0]


if __name__ == "__main__":
    if sys.argv[1:]:
        run_server(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            run_pair(Path(folder), (0, 0), "hccs")
            run_pair(Path(folder), (0, 1), "npu-roce")
