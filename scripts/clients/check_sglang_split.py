"""SGLang's prefill/decode classes: bootstrap server, manager, sender and receiver.

Two requests are in flight at once, and each is sent in two chunks, as chunked prefill does.
"""

import os
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from servers import HOST, eventually, free_port, only_loopback, second_process
from sglang.srt import distributed, runtime_context
from sglang.srt.disaggregation import mooncake
from sglang.srt.disaggregation.base import KVArgs, KVPoll
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine as wrapper
from sglang.srt.server_args import ServerArgs
from tensors import moved_here, noise

LAYER_COUNT, PAGE_COUNT, TOKENS_PER_PAGE, HEAD_COUNT, HEAD_LEN = 6, 32, 64, 8, 128
PAGE_LEN, ROW_LEN = TOKENS_PER_PAGE * HEAD_COUNT * HEAD_LEN * 2, 64
# A request's number is also its row in the buffer that has the first tokens.
PREFILLED = {1: [9, 2, 30, 31, 17], 2: [3, 4, 5, 6]}
DECODED = {1: [4, 5, 6, 20, 1], 2: [28, 29, 30, 7]}


def contents() -> tuple[torch.Tensor, torch.Tensor]:
    pages = noise(2 * LAYER_COUNT * PAGE_COUNT * PAGE_LEN).view(-1, PAGE_COUNT, PAGE_LEN)
    return pages, noise(4 * ROW_LEN, 1).view(-1, ROW_LEN)


def start_manager(mode: str, port: int, pages: torch.Tensor, rows: torch.Tensor) -> Any:
    settings = ServerArgs(
        model_path="dummy",
        device="cpu",
        host=HOST,
        disaggregation_mode=mode,
        disaggregation_bootstrap_port=port,
    )
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(settings, role="scheduler", ranks=ranks)
    distributed.init_distributed_environment(1, 0, f"tcp://{HOST}:{free_port()}", 0, "gloo")
    distributed.initialize_model_parallel()
    wrapper.init_mooncake_transfer_engine(HOST)
    layout = KVArgs()
    for kind, buffers in ("kv", pages), ("aux", [rows]), ("state", []):
        setattr(layout, f"{kind}_data_ptrs", [it.data_ptr() for it in buffers])
        setattr(layout, f"{kind}_data_lens", [it.nbytes for it in buffers])
        setattr(layout, f"{kind}_item_lens", [it[0].nbytes for it in buffers])
    vars(layout).update(
        engine_rank=0,
        pp_rank=0,
        system_dp_rank=0,
        gpu_id=0,
        rust_http_port=None,
        state_types=[],
        state_layer_ids=[],
        kv_cache_dtype_str="bfloat16",
        kv_layer_ids=[*range(LAYER_COUNT)] * 2,
        kv_head_num=HEAD_COUNT,
        total_kv_head_num=HEAD_COUNT,
        page_size=TOKENS_PER_PAGE,
        prefill_start_layer=0,
        prefill_end_layer=LAYER_COUNT,
    )
    return mooncake.MooncakeKVManager(layout, DisaggregationMode(mode), settings)


def await_state(state: int, *ends: Any) -> None:
    def has_arrived(end: Any) -> bool:
        if (current := end.poll()) == KVPoll.Failed:
            end.failure_exception()
        return bool(current == state)

    eventually(lambda: all(map(has_arrived, ends)))


def prefill(pipe: Connection, port: int) -> None:
    _server, memory = mooncake.MooncakeKVBootstrapServer(HOST, port), contents()
    manager = start_manager("prefill", port, *memory)
    senders = {at: mooncake.MooncakeKVSender(manager, f"{HOST}:{port}", at) for at in PREFILLED}
    pipe.send("registered")
    await_state(KVPoll.WaitingForInput, *senders.values())
    for request, sender in senders.items():
        sender.init(len(PREFILLED[request]), request)
    for chunk in slice(3), slice(3, None):
        for request, sender in senders.items():
            sender.send(np.array(PREFILLED[request][chunk], np.int32))
    await_state(KVPoll.Success, *senders.values())
    pipe.send(moved_here("write"))
    pipe.recv()


def decode(pipe: Connection, port: int) -> None:
    (pages, rows), address = map(torch.zeros_like, contents()), f"{HOST}:{port}"
    manager = start_manager("decode", port, pages, rows)
    pipe.recv()
    eventually(lambda: manager.try_ensure_parallel_info(address))
    receivers = {at: mooncake.MooncakeKVReceiver(manager, address, at) for at in DECODED}
    for request, receiver in receivers.items():
        receiver.init(0)
        await_state(KVPoll.WaitingForInput, receiver)
        receiver.send_metadata(np.array(DECODED[request], np.int32), request)
    await_state(KVPoll.Success, *receivers.values())

    sent_pages, sent_rows = contents()
    for request in DECODED:
        assert torch.equal(pages[:, DECODED[request]], sent_pages[:, PREFILLED[request]])
        assert torch.equal(rows[request], sent_rows[request])
    # Noise has no zeros, so this shows that nothing else was written.
    nbytes = sum(len(it) * len(pages) * PAGE_LEN + ROW_LEN for it in DECODED.values())
    assert pipe.recv() == pages.count_nonzero() + rows.count_nonzero() == nbytes
    print(f"SGLang's prefill/decode classes: {nbytes:,} bytes, all correct")
    pipe.send("equal")


def main() -> None:
    os.environ.update(MOONCAKE_PROTOCOL="tcp", SGLANG_HOST_IP=HOST, GLOO_SOCKET_IFNAME="lo")
    port = free_port()
    with second_process(prefill, port) as pipe:
        decode(pipe, port)


if __name__ == "__main__":
    with only_loopback():
        main()
