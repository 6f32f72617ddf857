"""The Mooncake connectors of a vLLM that has no CPU build, under its own scheduler.

There is no model. One process fills its blocks with noise, and another must find that noise in its
own blocks by the time that its scheduler lets the request run. The argument names the connector.
"""

import json
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from servers import HOST, eventually, free_port, only_loopback, pool, second_process
from tensors import moved_here, noise
from vllm import SamplingParams, __version__, config, distributed
from vllm.distributed.kv_transfer import ensure_kv_transfer_initialized
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

LAYER_COUNT, BLOCK_LEN, HEAD_COUNT, HEAD_LEN = 6, 128, 8, 128
BLOCK_BYTES = LAYER_COUNT * 2 * BLOCK_LEN * HEAD_COUNT * HEAD_LEN * 2
# Each prompt has this many full blocks, and one more token.
BLOCK_COUNTS = {"short": 2, "long": 5}
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": HEAD_COUNT,
    "num_key_value_heads": HEAD_COUNT,
    "hidden_size": HEAD_COUNT * HEAD_LEN,
}


def settings_for(folder: Path, connector: str, role: str) -> Any:
    extra = {"mooncake_protocol": "tcp", "lookup_rpc_port": free_port()}
    return config.VllmConfig(
        model_config=config.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True),
        cache_config=config.CacheConfig(block_size=BLOCK_LEN),
        kv_transfer_config=config.KVTransferConfig(
            kv_connector=connector, kv_role=role, engine_id=role, kv_connector_extra_config=extra
        ),
    )


class Server:
    """One rank's scheduler, cache and connector."""

    def __init__(self, folder: Path, connector: str, role: str) -> None:
        torch.accelerator.current_device_index = lambda: 0
        torch.cuda.Event = torch.cpu.Event
        settings = settings_for(folder, connector, role)
        spec = AttentionSpec(
            block_size=BLOCK_LEN, num_kv_heads=HEAD_COUNT, head_size=HEAD_LEN, dtype=torch.bfloat16
        )
        layer = FullAttentionManager.layer_config(spec)
        layers = [{f"model.layers.{at}.self_attn.attn": layer for at in range(LAYER_COUNT)}]
        with config.set_current_vllm_config(settings):
            distributed.init_distributed_environment(1, 0, f"tcp://{HOST}:{free_port()}", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
            layout = resolve_kv_cache_layout(settings, [["LBHNC"]])
            groups = kv_cache_planning.get_global_kv_cache_groups(settings, layers)
            plan, [rank_plan] = kv_cache_planning.plan_kv_cache(
                settings, layers, [32 * BLOCK_BYTES], groups
            )
            settings.cache_config.num_gpu_blocks = plan.num_blocks
            ensure_kv_transfer_initialized(settings, rank_plan)
            self.caches = allocate_kv_cache(rank_plan, torch.device("cpu"), layout)
            self.worker = ActiveKVConnector(settings, rank_plan, self.caches, None)
            self.scheduler = Scheduler(settings, plan, StructuredOutputManager(settings), BLOCK_LEN)
        kv_cache_utils.init_none_hash(sha256)
        self.is_producer = role == "kv_producer"
        self.replies: dict[str, Any] = {}

    def add(self, name: str, parameters: dict[str, Any]) -> None:
        count, hasher = (
            BLOCK_COUNTS[name],
            kv_cache_utils.get_request_block_hasher(BLOCK_LEN, sha256),
        )
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": parameters})
        tokens = [count] * (count * BLOCK_LEN + 1)
        self.scheduler.add_request(Request(name, tokens, sampling, None, block_hasher=hasher))

    def forward(self, request: Any) -> None:
        count = BLOCK_COUNTS[request.req_id]
        blocks = request.block_ids[0][:count]
        contents = noise(count * BLOCK_BYTES, count).view(LAYER_COUNT, -1)
        assert request.num_computed_tokens == (0 if self.is_producer else count * BLOCK_LEN)
        for cache, content in zip(self.caches.values(), contents, strict=True):
            cache = cache.view(torch.uint8)
            content = content.view(count, *cache.shape[1:])
            if self.is_producer:
                cache[blocks] = content
            else:
                assert torch.equal(cache[blocks], content)

    def step(self) -> bool:
        """Whether every request has ended and its blocks are free."""
        batch = self.scheduler.schedule()
        self.worker.pre_forward(batch)
        for request in batch.scheduled_new_reqs:
            self.forward(request)
        self.worker.finish_forward()
        names = list(batch.num_scheduled_tokens)
        output = ModelRunnerOutput(names, [[0] for _ in names])
        output.kv_connector_output = self.worker.post_forward(batch.finished_req_ids)
        self.worker.transfer_results_taker()(output)
        for replies in self.scheduler.update_from_output(batch, output).values():
            self.replies |= {reply.request_id: reply for reply in replies.outputs}
        return not self.scheduler.kv_cache_manager.usage and not self.scheduler.requests


def produce(pipe: Connection, folder: Path, connector: str) -> None:
    server = Server(folder, connector, "kv_producer")
    for name in BLOCK_COUNTS:
        server.add(name, {"do_remote_decode": True, "transfer_id": name})
    is_store = "Store" in connector
    eventually(lambda: server.step() or (not is_store and len(server.replies) == len(BLOCK_COUNTS)))
    pipe.send({name: reply.kv_transfer_params for name, reply in server.replies.items()})
    eventually(server.step)
    pipe.send(moved_here("write"))
    pipe.recv()


def consume(pipe: Connection, folder: Path, connector: str) -> None:
    server = Server(folder, connector, "kv_consumer")
    handed_over = pipe.recv()
    # In the other order, the requests get other blocks.
    for name in reversed(BLOCK_COUNTS):
        # A router adds these.
        parameters = {
            "do_remote_prefill": True,
            "transfer_id": name,
            "remote_engine_id": "kv_producer",
            "remote_bootstrap_addr": f"http://{HOST}:{os.environ['VLLM_MOONCAKE_BOOTSTRAP_PORT']}",
        }
        server.add(name, parameters | (handed_over[name] or {}))
    eventually(server.step)
    assert [server.replies[name].new_token_ids for name in BLOCK_COUNTS] == [[0], [0]]
    written, read = pipe.recv(), moved_here("read")
    assert max(written, read) >= sum(BLOCK_COUNTS.values()) * BLOCK_BYTES
    counts = f"{written:,} bytes written and {read:,} read"
    print(f"vLLM {__version__}'s {connector}: {counts}, all correct")
    pipe.send("equal")


def main(connector: str) -> None:
    with only_loopback(), pool() as settings, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        (folder / "store.json").write_text(json.dumps(settings | {"mode": "standalone-store"}))
        os.environ.update(
            GLOO_SOCKET_IFNAME="lo",
            MOONCAKE_CONFIG_PATH=str(folder / "store.json"),
            VLLM_HOST_IP=HOST,
            VLLM_MOONCAKE_BOOTSTRAP_PORT=str(free_port()),
        )
        with second_process(produce, folder, connector) as pipe:
            consume(pipe, folder, connector)


if __name__ == "__main__":
    main(sys.argv[1])
