"""The store's tensor calls must give the results, and store the bytes, of Mooncake's own wheel.

One process stores and another reads. The argument is a folder that has Mooncake's own package.
"""

import os
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from servers import HOST, master, only_loopback, second_process
from tensors import bytes_of, noise

HEADER_LEN, BUFFER_LEN = 304, 4096
DTYPES = """float32 float64 float16 bfloat16 float8_e4m3fn float8_e5m2 bool
    int8 int16 int32 int64 uint8 uint16 uint32 uint64"""
PUTS = "put_tensor", "pub_tensor", "upsert_tensor", "upsert_pub_tensor"
PUTS_FROM = "put_tensor_from", "upsert_tensor_from"


def samples() -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for seed, name in enumerate(DTYPES.split()):
        dtype = getattr(torch, name)
        data = noise(24 * dtype.itemsize, seed)
        whole = (data & 1 if dtype == torch.bool else data).view(dtype).view(2, 3, 4)
        shapes = {
            "whole": whole,
            "transposed": whole.transpose(0, 2),
            "sliced": whole[1, :, 1::2],
            "expanded": whole[:1].expand(3, 3, 4),
            "of eight dimensions": whole.view(1, 2, 1, 3, 1, 2, 1, 2),
            "empty": whole[:, :0],
            "scalar": whole[1, 2, 3],
        }
        tensors |= {f"{name} {shape}": tensor for shape, tensor in shapes.items()}
    return tensors


def described(tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return str(tensor.dtype), tuple(tensor.shape), bytes_of(tensor.contiguous()).tolist()


def connect(address: str, segment_len: int) -> tuple[Any, torch.Tensor]:
    """A store, and a registered buffer for each sample."""
    from mooncake.store import MooncakeDistributedStore

    store = MooncakeDistributedStore()
    assert store.setup(HOST, "P2PHANDSHAKE", segment_len, 1 << 24, "tcp", "", address) == 0
    buffers = torch.zeros(len(samples()), BUFFER_LEN, dtype=torch.uint8)
    assert store.register_buffer(buffers.data_ptr(), buffers.nbytes) == 0
    return store, buffers


def keys_of(call: str) -> list[str]:
    return [f"{call} of {name}" for name in samples()]


def both_forms(store: Any, call: str, lists: list[list[Any]], *rest: Any) -> Iterator[Any]:
    """Stores under two sets of keys: one by one, and as a batch."""
    for key, *arguments in zip(keys_of(call), *lists, strict=True):
        yield key, getattr(store, call)(key, *arguments, *rest)
    keys = keys_of(f"batch_{call}")
    yield from zip(keys, getattr(store, f"batch_{call}")(keys, *lists, *rest), strict=True)


def write(pipe: Connection, address: str) -> None:
    from mooncake.store import ReplicateConfig

    (store, buffers), tensors = connect(address, 1 << 26), list(samples().values())
    for call in PUTS + PUTS_FROM:
        if "upsert" in call:
            for key in keys_of(call) + keys_of(f"batch_{call}"):
                assert store.put_tensor(key, torch.ones(5)) == 0
    results: dict[str, Any] = {}
    for call in PUTS:
        config = [ReplicateConfig()] if "pub" in call else []
        results.update(both_forms(store, call, [tensors], *config))
    starts = [buffer.data_ptr() for buffer in buffers]
    sizes = store.batch_get_into(keys_of("put_tensor"), starts, [BUFFER_LEN] * len(starts))
    for call in PUTS_FROM:
        results.update(both_forms(store, call, [starts, sizes]))
    pipe.send(results)
    pipe.recv()
    store.close()


def read(pipe: Connection, address: str) -> None:
    (store, buffers), results = connect(address, 0), {}
    starts, sizes = [buffer.data_ptr() for buffer in buffers], [BUFFER_LEN] * len(buffers)
    for call in PUTS + PUTS_FROM:
        for key in keys_of(call) + keys_of(f"batch_{call}"):
            results[f"bytes after {key}"] = store.get(key)
    keys = keys_of("put_tensor")
    for call, lists in ("get_tensor", [keys]), ("get_tensor_into", [keys, starts, sizes]):
        buffers.zero_()
        singles = [described(it) for it in map(getattr(store, call), *lists)]
        results.update(zip(keys_of(call), singles, strict=True))
        buffers.zero_()
        batch = map(described, getattr(store, f"batch_{call}")(*lists))
        results.update(zip(keys_of(f"batch_{call}"), batch, strict=True))
    pipe.send((sys.modules["mooncake.store"].__file__, results))
    store.close()


def outcomes(program: Path | str) -> tuple[Path, dict[str, Any]]:
    """The file from which `mooncake.store` came, and what each call gave."""
    with master(path=program) as settings:
        address = settings["master_server_address"]
        with second_process(write, address) as writer:
            written = writer.recv()
            with second_process(read, address) as reader:
                module, results = reader.recv()
            writer.send("read")
    return Path(module), written | results


def main() -> None:
    folder = Path(sys.argv[1])
    our_module, ours = outcomes("mooncake_master")
    sys.path.insert(0, str(folder))
    os.environ.update(KVFERRY_AS_MOONCAKE="0", MC_LOG_LEVEL="ERROR")
    their_module, theirs = outcomes(folder / "mooncake" / "mooncake_master")
    assert their_module.is_relative_to(folder) and not our_module.is_relative_to(folder)

    for name, tensor in samples().items():
        stored = ours[f"bytes after put_tensor of {name}"]
        assert list(stored[HEADER_LEN:]) == described(tensor)[2], name
    differing = [case for case in theirs if ours[case] != theirs[case]]
    for case in differing:
        print(f"{case}: Mooncake has {theirs[case]}, and kvferry {ours[case]}")
    equal_count = len(theirs) - len(differing)
    print(f"Tensor calls: {equal_count:,} of {len(theirs):,} results and objects equal Mooncake's")
    if differing:
        raise SystemExit("failed")


if __name__ == "__main__":
    with only_loopback():
        main()
