"""A simulated NPU under vLLM-Ascend, and stand-ins for its modules that need a real one."""

import ctypes
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from servers import HOST, free_port

from cards import Npu
from devices import Simulator

HEAD_COUNT, HEAD_LEN = 8, 128


def stand_in(name: str, **members: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)


@contextmanager
def simulated_npus(folder: Path) -> Iterator[dict[str, str]]:
    """The environment of workers whose settings are in `store.json`. None may break a rule."""
    simulator, violations = Simulator(folder), folder / "violations"
    yield os.environ | {
        "LD_LIBRARY_PATH": f"{simulator.build('npu').parent}:{simulator.build_hixl()}",
        "SIM_VIOLATIONS": str(violations),
        "MOONCAKE_CONFIG_PATH": str(folder / "store.json"),
        "VLLM_HOST_IP": HOST,
        "VLLM_PLUGINS": "",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    assert not violations.exists(), violations.read_text()


def start_npu(index: int) -> Any:
    """Its memory is expandable segments, as vLLM-Ascend has it by default."""
    import vllm.config  # noqa: F401  It would take the stand-in below for a real torch_npu.

    card = Npu(index)
    card.set("expandable")
    stand_in("torch_npu")
    stand_in("vllm_ascend.distributed.parallel_state", get_global_rank=id, get_p_tp_group=None)
    settings = SimpleNamespace(enable_kv_nz=False)
    stand_in("vllm_ascend.ascend_config", get_ascend_config=lambda: settings, init_ascend_config=id)
    stand_in(
        "vllm_ascend.utils",
        enable_custom_op=lambda: False,
        enable_sfa_dcp_replicated_indexer=lambda _: False,
    )
    stand_in(
        "vllm_ascend.distributed.utils",
        get_decode_context_model_parallel_rank=lambda: 0,
        get_decode_context_model_parallel_world_size=lambda: 1,
    )
    torch.npu = SimpleNamespace(set_device=lambda _: card.bind(index), current_device=lambda: index)
    return card


def on_npu(card: Any, tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the NPU, which faults if the CPU touches it."""
    start = card.allocate(tensor.nbytes)
    card.copy(start, tensor.data_ptr(), tensor.nbytes, True)
    memory = (ctypes.c_char * tensor.nbytes).from_address(start)
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)


def on_host(card: Any, tensor: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_like(tensor)
    card.copy(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes, False)
    return copy


def start_vllm(folder: Path, role: str, layer_count: int, block_len: int) -> Any:
    """The settings of a server with one rank, for a model that is never loaded."""
    from vllm import config, distributed

    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layer_count,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": HEAD_COUNT,
        "hidden_size": HEAD_COUNT * HEAD_LEN,
    }
    (folder / "config.json").write_text(json.dumps(model))
    one_rank = {"tp_size": 1, "dp_size": 1}
    settings = config.VllmConfig(
        model_config=config.ModelConfig(str(folder), skip_tokenizer_init=True),
        cache_config=config.CacheConfig(block_size=block_len),
        kv_transfer_config=config.KVTransferConfig(
            kv_connector="MooncakeConnector",
            kv_role=role,
            kv_port=free_port(),
            kv_connector_extra_config={"prefill": one_rank, "decode": one_rank},
        ),
    )
    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(1, 0, f"tcp://{HOST}:{free_port()}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    return settings
