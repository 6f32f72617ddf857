"""SGLang's engine wrapper writes torch tensors to a second process, which uses the native API."""

import multiprocessing
import os
from multiprocessing.connection import Connection

import torch

import kvferry

HOST = "127.0.0.1"
PAGE_COUNT, PAGE_LEN = 512, 64 << 10


def pages() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(PAGE_COUNT, PAGE_LEN // 2, generator=generator).bfloat16()


def receive(pipe: Connection) -> None:
    cache = torch.zeros(2, PAGE_COUNT, PAGE_LEN // 2, dtype=torch.bfloat16)
    with kvferry.Engine(HOST) as engine, engine.register(cache) as region:
        pipe.send((engine.name, region.address))
        pipe.recv()
        is_right = torch.equal(cache, torch.stack([pages(), pages().flip(0)]))
        pipe.send((is_right, engine.stats().bytes_written_by_peers))


def main() -> None:
    os.environ.update(MOONCAKE_PROTOCOL="tcp", SGLANG_HOST_IP=HOST)
    from sglang.multimodal_gen.runtime.disaggregation.transport.engine import create_transfer_engine

    pipe, far_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    context.Process(target=receive, args=[far_end], daemon=True).start()
    far_end.close()
    peer, address = pipe.recv()

    engine, source = create_transfer_engine(HOST), pages()
    engine.register_buffer(source.data_ptr(), source.nbytes)
    here = [page.data_ptr() for page in source]
    there = [address + 2 * source.nbytes - (at + 1) * PAGE_LEN for at in range(PAGE_COUNT)]
    assert engine.transfer_sync(peer, source.data_ptr(), address, source.nbytes) == 0
    assert engine.batch_transfer_sync(peer, here, there, [PAGE_LEN] * PAGE_COUNT) == 0
    engine.deregister_buffer(source.data_ptr())

    pipe.send("compare")
    assert pipe.recv() == (True, 2 * source.nbytes)
    print(f"SGLang: {2 * source.nbytes:,} bytes moved, all correct")


if __name__ == "__main__":
    main()
