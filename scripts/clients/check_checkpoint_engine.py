"""checkpoint-engine's peer-to-peer store: a new rank reads the weights that another one holds."""

import os
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch
from checkpoint_engine import P2PStore
from servers import only_loopback, second_process
from tensors import moved_here, noise

WEIGHT_LENS = {"embedding": 48 << 20, "projection": 5_000_002, "bias": 2}


def weights() -> dict[str, torch.Tensor]:
    return {name: noise(nbytes, nbytes) for name, nbytes in WEIGHT_LENS.items()}


def start_store(rank: int) -> Any:
    os.environ["RANK"] = str(rank)
    # Its DeviceManager refuses a host that has no accelerator.
    devices = SimpleNamespace(
        device_module=torch.cpu, transfer_engine_protocol="rdma", rdma_device=lambda _: ""
    )
    return P2PStore(devices)


def hold(pipe: Connection) -> None:
    store, held = start_store(0), weights()
    store.register_named_tensors(held)
    pipe.send((store.addr, [tensor.data_ptr() for tensor in held.values()]))
    pipe.recv()
    pipe.send(store.unregister_named_tensors(list(held)))
    pipe.recv()


def join(pipe: Connection) -> None:
    store, lens = start_store(1), list(WEIGHT_LENS.values())
    bucket = torch.zeros(sum(lens), dtype=torch.uint8)
    store.register_named_tensors({"bucket": bucket})
    (peer, there), here = pipe.recv(), [part.data_ptr() for part in bucket.split(lens)]
    store.batch_transfer_sync_read(peer, here, there, lens)
    assert torch.equal(bucket, torch.cat([*weights().values()]))
    assert moved_here("read") == bucket.nbytes

    pipe.send("read")
    assert pipe.recv() == len(lens)
    assert store.engine.batch_transfer_sync_read(peer, here, there, lens) < 0
    print(f"checkpoint-engine's P2PStore: {bucket.nbytes:,} bytes, all correct")
    pipe.send("refused")


if __name__ == "__main__":
    with only_loopback(), second_process(hold) as pipe:
        join(pipe)
