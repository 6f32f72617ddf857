"""The calls that store torch's tensors. An object is Mooncake's header, and then the elements."""

import math
import struct
import sys
from collections.abc import Sequence
from ctypes import c_char
from dataclasses import replace
from typing import Any, NamedTuple

import kvferry
from kvferry import _native

from ._codes import INVALID
from ._config import ReplicateConfig
from ._fragments import pair_up
from ._gets import Gets
from ._puts import PLAIN, Key, Keys, Puts, Word, Words

_MAGIC, _VERSION, _DIMENSIONS_MAX = 0x4D4F4F4E, 1, 8
# Magic, version, header size, type, dimension count, layout, flags, the elements' offset and bytes,
# the whole's shape, this part's shape, and what only shards use.
_HEADER = struct.Struct("<IHHiiIIQQ8q8q136x")
_TYPES = """float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool float16 bfloat16
    float8_e4m3fn float8_e5m2""".split()  # noqa: SIM905


class _Layout(NamedTuple):
    type_name: str
    shape: tuple[int, ...]
    offset: int


class Tensors(Puts, Gets):
    """A get gives `None` on every failure."""

    def put_tensor(self, key: Key, tensor: Any) -> int:
        return self.batch_pub_tensor([key], [tensor])[0]

    def pub_tensor(self, key: Key, tensor: Any, config: ReplicateConfig = PLAIN) -> int:
        return self.batch_pub_tensor([key], [tensor], config)[0]

    def upsert_tensor(self, key: Key, tensor: Any) -> int:
        return self.batch_upsert_pub_tensor([key], [tensor])[0]

    def upsert_pub_tensor(self, key: Key, tensor: Any, config: ReplicateConfig = PLAIN) -> int:
        return self.batch_upsert_pub_tensor([key], [tensor], config)[0]

    def batch_put_tensor(self, keys: Keys, tensors_list: Sequence[Any]) -> list[int]:
        return self.batch_pub_tensor(keys, tensors_list)

    def batch_upsert_tensor(self, keys: Keys, tensors_list: Sequence[Any]) -> list[int]:
        return self.batch_upsert_pub_tensor(keys, tensors_list)

    def batch_pub_tensor(
        self, keys: Keys, tensors_list: Sequence[Any], config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put_tensors(keys, tensors_list, config, replaces=False)

    def batch_upsert_pub_tensor(
        self, keys: Keys, tensors_list: Sequence[Any], config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put_tensors(keys, tensors_list, config, replaces=True)

    def put_tensor_from(self, key: Key, buffer_ptr: Word, size: Word) -> int:
        return self.batch_put_tensor_from([key], [buffer_ptr], [size])[0]

    def upsert_tensor_from(self, key: Key, buffer_ptr: Word, size: Word) -> int:
        return self.batch_upsert_tensor_from([key], [buffer_ptr], [size])[0]

    def batch_put_tensor_from(self, keys: Keys, buffer_ptrs: Words, sizes: Words) -> list[int]:
        if not _are_tensors(buffer_ptrs, sizes):
            return [INVALID] * len(keys)
        return self.batch_put_from(keys, buffer_ptrs, sizes)

    def batch_upsert_tensor_from(self, keys: Keys, buffer_ptrs: Words, sizes: Words) -> list[int]:
        if not _are_tensors(buffer_ptrs, sizes):
            return [INVALID] * len(keys)
        return self.batch_upsert_from(keys, buffer_ptrs, sizes)

    def get_tensor(self, key: Key) -> Any:
        return self.batch_get_tensor([key])[0]

    def batch_get_tensor(self, keys: Keys) -> list[Any]:
        return [it and _tensor_in(it, it.ptr(), len(it)) for it in self.batch_get_buffer(keys)]

    def get_tensor_into(self, key: Key, buffer_ptr: Word, size: Word) -> Any:
        """The tensor's elements stay in the buffer, which must be host memory."""
        [tensor] = self.batch_get_tensor_into([key], [buffer_ptr], [size])
        return None if isinstance(tensor, int) else tensor

    def batch_get_tensor_into(self, keys: Keys, buffer_ptrs: Words, sizes: Words) -> list[Any]:
        if not (self._membership and pair_up(keys, buffer_ptrs, sizes) and all(buffer_ptrs)):
            return [INVALID] * len(keys)
        return [
            _tensor_in((c_char * size).from_address(start), start, size) if size > 0 else None
            for start, size in zip(
                map(int, buffer_ptrs), self.batch_get_into(keys, buffer_ptrs, sizes), strict=True
            )
        ]

    def _put_tensors(
        self, keys: Keys, tensors: Sequence[Any], config: ReplicateConfig, replaces: bool
    ) -> list[int]:
        results = [INVALID] * len(keys)
        if not pair_up(keys, tensors):
            return results
        if len(config.preferred_segments) not in (0, config.replica_num):
            return results
        values = {at: parts for at, tensor in enumerate(tensors) if (parts := _parts_of(tensor))}
        if config.group_ids is not None and len(config.group_ids) == len(keys):
            config = replace(config, group_ids=[config.group_ids[at] for at in values])
        codes = self._put_each([keys[at] for at in values], list(values.values()), config, replaces)
        for at, code in zip(values, codes, strict=True):
            results[at] = code
        return results


def _parts_of(tensor: Any) -> list[object] | None:
    """The header and the elements, or `None` for what the header cannot describe."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(tensor, torch.Tensor)
    name = str(tensor.dtype).removeprefix("torch.") if is_tensor else ""
    if name not in _TYPES or tensor.ndim > _DIMENSIONS_MAX:
        _native.log_error(
            f"a tensor must be torch's, of a plain type and {_DIMENSIONS_MAX} dimensions at most"
        )
        return None
    shape = [*tensor.shape, *[-1] * (_DIMENSIONS_MAX - tensor.ndim)]
    header = _HEADER.pack(
        _MAGIC,
        _VERSION,
        _HEADER.size,
        _TYPES.index(name),
        tensor.ndim,
        0,
        0,
        _HEADER.size,
        tensor.nbytes,
        *shape,
        *shape,
    )
    return [header, tensor.detach().contiguous()] if tensor.nbytes else [header]


def _layout_at(start: Word, size: int) -> _Layout | None:
    """What the header of an object in host memory says, or `None` if it has no valid one."""
    try:
        header = _native.peek(start, _HEADER.size) if size >= _HEADER.size else bytes(_HEADER.size)
    except kvferry.Error:
        return None
    magic, version, header_len, kind, ndim, _, _, offset, nbytes, *shapes = _HEADER.unpack(header)
    shape = shapes[_DIMENSIONS_MAX:]
    is_valid = (
        (magic, version, header_len) == (_MAGIC, _VERSION, _HEADER.size)
        and 0 <= kind < len(_TYPES)
        and 0 <= ndim <= _DIMENSIONS_MAX
        and all(extent >= 0 if at < ndim else extent == -1 for at, extent in enumerate(shape))
        and _HEADER.size <= offset == size - nbytes
    )
    # As in Mooncake, a scalar comes back with one dimension.
    return _Layout(_TYPES[kind], tuple(shape[:ndim]) or (1,), offset) if is_valid else None


def _are_tensors(starts: Words, sizes: Words) -> bool:
    return pair_up(starts, sizes) and all(map(_layout_at, starts, map(int, sizes)))


def _tensor_in(buffer: Any, start: int, size: int) -> Any:
    if not (layout := _layout_at(start, size)):
        return None
    import torch

    dtype, count = getattr(torch, layout.type_name), math.prod(layout.shape)
    if count * dtype.itemsize != size - layout.offset:
        return None
    if count == 0:
        return torch.empty(layout.shape, dtype=dtype)
    return torch.frombuffer(buffer, dtype=dtype, offset=layout.offset).view(layout.shape)
