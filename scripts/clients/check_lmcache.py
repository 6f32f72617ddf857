"""LMCache's store connector and its peer channel, each between two processes."""

import asyncio
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.connector import mooncakestore_connector
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.utils import CacheEngineKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.transfer_channel.impl import mooncake_te_impl
from servers import HOST, free_port, pool, second_process
from tensors import bytes_of, moved_here, noise

CHUNK_COUNT, CHUNK_LEN = 8, 30 * 2 * 256 * 3 * 64 * 2
LEN = CHUNK_COUNT * CHUNK_LEN


def connect(settings: dict[str, Any], has_meta: bool) -> tuple[Any, list[Any]]:
    extra = settings | {"save_chunk_meta": has_meta, "transfer_timeout": 30}
    config = LMCacheEngineConfig.from_defaults(max_local_cpu_size=0.25, extra_config=extra)
    metadata = LMCacheMetadata("model", 1, 1, 0, 0, torch.bfloat16, (30, 2, 256, 3, 64))
    loop, memory = asyncio.get_running_loop(), LocalCPUBackend(config, metadata)
    keys = [
        CacheEngineKey(f"model-{has_meta}", 1, 0, at, torch.bfloat16) for at in range(CHUNK_COUNT)
    ]
    return mooncakestore_connector.MooncakestoreConnector(loop, memory, config), keys


async def save(settings: dict[str, Any], has_meta: bool) -> None:
    connector, keys = connect(settings, has_meta)
    shape = connector.meta_shapes, connector.meta_dtypes, connector.meta_fmt
    chunks = [connector.local_cpu_backend.allocate(*shape) for _ in keys]
    for seed, chunk in enumerate(chunks):
        bytes_of(chunk.tensor).copy_(noise(CHUNK_LEN, seed))
    await connector.put(keys[0], chunks[0])
    await connector.batched_put(keys[1:], chunks[1:])
    for chunk in chunks:
        chunk.ref_count_down()
    await connector.close()


async def load(settings: dict[str, Any], has_meta: bool) -> None:
    connector, keys = connect(settings, has_meta)
    absent, before = CacheEngineKey("absent", 1, 0, 0, torch.bfloat16), moved_here("read")
    assert await connector.exists(keys[0]) and not await connector.exists(absent)
    *chunks, miss = await connector.batched_get([*keys, absent])
    for seed, chunk in enumerate(chunks):
        assert torch.equal(bytes_of(chunk.tensor), noise(CHUNK_LEN, seed))
        chunk.ref_count_down()
    assert miss is None and moved_here("read") - before >= LEN
    print(f"LMCache's store connector, save_chunk_meta={has_meta}: {LEN:,} bytes, all correct")
    await connector.close()


def open_channel(memory: torch.Tensor) -> Any:
    url, region = f"{HOST}:{free_port()}", L1MemoryDesc(memory.data_ptr(), LEN, 4096)
    return mooncake_te_impl.MooncakeTeTransferChannelContext(region, url, url)


def serve(pipe: Connection, settings: dict[str, Any]) -> None:
    for has_meta in False, True:
        asyncio.run(save(settings, has_meta))
    memory = noise(LEN)
    channel = open_channel(memory)
    pipe.send(channel.advertise_url)
    pipe.recv()
    channel.close()


def check_channel(peer: str) -> None:
    memory = torch.zeros(LEN, dtype=torch.uint8)
    channel, before = open_channel(memory), moved_here("read")
    places = channel.get_transfer_channel_address(
        [(at, CHUNK_LEN) for at in range(0, LEN, CHUNK_LEN)]
    )
    client = channel.get_transfer_channel_client(peer)
    task = client.submit_read(places, places[::-1])
    while not (result := client.query_read_status(task)).finished:
        time.sleep(0.01)
    assert all(result.succeeded_mask)
    assert torch.equal(memory.view(CHUNK_COUNT, -1), noise(LEN).view(CHUNK_COUNT, -1).flip(0))
    assert moved_here("read") - before == LEN
    print(f"LMCache's peer channel: {LEN:,} bytes, all correct")
    channel.close()


def main() -> None:
    with pool() as settings, second_process(serve, settings) as pipe:
        check_channel(pipe.recv())
        for has_meta in False, True:
            asyncio.run(load(settings, has_meta))
        pipe.send("done")


if __name__ == "__main__":
    main()
