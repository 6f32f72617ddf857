"""The calls that store objects. An upsert is a put that replaces."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

import kvferry
from kvferry import _native
from kvferry._buffers import Memory, memory_of

from ._codes import code_of, codes_of
from ._config import ReplicateConfig, options_of
from ._session import Session

Key = str | bytes
Keys = Sequence[Key]
Word = SupportsIndex
Words = Sequence[SupportsIndex]

PLAIN = ReplicateConfig()
_PLAIN_OPTIONS = {False: _native.PutOptions(), True: _native.PutOptions(replaces=True)}


class Puts(Session):
    """The puts. Each returns 0 for success, also if the key has an object already."""

    def put(self, key: Key, value: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_buffer(key, value, config)

    def upsert(self, key: Key, value: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_buffer(key, value, config, replaces=True)

    def put_parts(self, key: Key, *parts: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_buffers([key], [parts], config) if _has_bytes(parts) else 0

    def upsert_parts(self, key: Key, *parts: object, config: ReplicateConfig = PLAIN) -> int:
        return self._put_buffers([key], [parts], config, replaces=True) if _has_bytes(parts) else 0

    def put_batch(
        self, keys: Keys, values: Sequence[object], config: ReplicateConfig = PLAIN
    ) -> int:
        return self._put_buffers(keys, each_alone(values), config)

    def upsert_batch(
        self, keys: Keys, values: Sequence[object], config: ReplicateConfig = PLAIN
    ) -> int:
        return self._put_buffers(keys, each_alone(values), config, replaces=True)

    def put_from(
        self, key: Key, buffer_ptr: Word, size: Word, config: ReplicateConfig = PLAIN
    ) -> int:
        return 0 if size == 0 else self._put([key], [[buffer_ptr]], [[size]], config)[0]

    def upsert_from(
        self, key: Key, buffer_ptr: Word, size: Word, config: ReplicateConfig = PLAIN
    ) -> int:
        return 0 if size == 0 else self._put([key], [[buffer_ptr]], [[size]], config, True)[0]

    def put_from_with_metadata(
        self,
        key: Key,
        buffer_ptr: Word,
        metadata_buffer_ptr: Word,
        size: Word,
        metadata_size: Word,
        config: ReplicateConfig = PLAIN,
    ) -> int:
        starts, lens = [metadata_buffer_ptr, buffer_ptr], [metadata_size, size]
        return 0 if size == 0 else self._put([key], [starts], [lens], config)[0]

    def batch_put_from(
        self, keys: Keys, buffer_ptrs: Words, sizes: Words, config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put(keys, each_alone(buffer_ptrs), each_alone(sizes), config)

    def batch_upsert_from(
        self, keys: Keys, buffer_ptrs: Words, sizes: Words, config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self._put(keys, each_alone(buffer_ptrs), each_alone(sizes), config, replaces=True)

    def batch_put_from_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Words],
        all_sizes: Sequence[Words],
        config: ReplicateConfig = PLAIN,
    ) -> list[int]:
        return self._put(keys, all_buffer_ptrs, all_sizes, config, may_prefer_node=True)

    def batch_put_from_ascend(
        self, key: Key, buffer_ptrs: Words, sizes: Words, config: ReplicateConfig = PLAIN
    ) -> list[int]:
        return self.batch_put_from_multi_buffers([key], [buffer_ptrs], [sizes], config)

    def _put(
        self,
        keys: Keys,
        starts: Sequence[Words],
        lens: Sequence[Words],
        config: ReplicateConfig,
        replaces: bool = False,
        may_prefer_node: bool = False,
        is_raw: bool = True,
    ) -> list[int]:
        try:
            if config is PLAIN:
                options = _PLAIN_OPTIONS[replaces]
            else:
                options = options_of(config, replaces=replaces, may_prefer_node=may_prefer_node)
            outcomes = self._joined.store.put(keys, starts, lens, options, config.group_ids, is_raw)
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
        # Mooncake gives 0 whether it has stored a value or found one.
        return [min(0, code) for code in codes_of(outcomes)]

    def _put_buffers(
        self,
        keys: Keys,
        values: Sequence[Sequence[object]],
        config: ReplicateConfig,
        replaces: bool = False,
    ) -> int:
        """Stores Python's buffers, and returns one code for all the keys."""
        if values and not keys:
            return code_of(kvferry.InvalidInputError("each value needs a key"))
        return min(self._put_each(keys, values, config, replaces), default=0)

    def _put_each(
        self,
        keys: Keys,
        values: Sequence[Sequence[object]],
        config: ReplicateConfig,
        replaces: bool,
    ) -> list[int]:
        try:
            memories = [[_memory_of(part) for part in parts] for parts in values]
            lens = [[each.nbytes for each in parts] for parts in memories]
            self._check_lens(len(keys), [sum(each) for each in lens])
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
        starts = [[each.address for each in parts] for parts in memories]
        return self._put(keys, starts, lens, config, replaces, is_raw=False)

    def _put_buffer(
        self, key: Key, value: object, config: ReplicateConfig, replaces: bool = False
    ) -> int:
        """Stores one value without a batch's lists, which would slow a small put."""
        try:
            memory = _memory_of(value)
            self._check_lens(1, [memory.nbytes])
        except kvferry.Error as error:
            return code_of(error)
        starts, lens = [[memory.address]], [[memory.nbytes]]
        return self._put([key], starts, lens, config, replaces, is_raw=False)[0]

    def _check_lens(self, key_count: int, lens: list[int]) -> None:
        if 0 in lens or key_count != len(lens):
            raise kvferry.InvalidInputError("each key needs one value that is not empty")
        # `_joined` raises before `setup`, when the limit is still 0 and would be the wrong cause.
        if self._joined and sum(lens) > self._local_buffer_len:
            raise self._excess(sum(lens))


def each_alone(items: Sequence[Any]) -> list[list[Any]]:
    return [[item] for item in items]


def _has_bytes(parts: Sequence[Any]) -> bool:
    return any(memoryview(part).nbytes for part in parts)


def _memory_of(value: Any) -> Memory:
    try:
        return memory_of(value, writable=False)
    except kvferry.InvalidInputError:
        view = memoryview(value)
        if view.c_contiguous:
            raise
        return memory_of(view.tobytes(), writable=False)
