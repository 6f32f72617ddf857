"""The calls that read whole objects."""

from collections.abc import Sequence

import kvferry

from ._codes import code_of, codes_of, log_first_error
from ._memory import BufferHandle, blank_handle
from ._puts import Key, Keys, Word, Words, each_alone
from ._session import Session


class Gets(Session):
    """The reads. A call that takes pointers returns each object's size."""

    def get(self, key: Key, /) -> bytes:
        """`b""` on every failure."""
        try:
            [value] = self._joined.store.get([key], self._local_buffer_len)
        except kvferry.Error as error:
            value = error
        if isinstance(value, bytes):
            return value
        log_first_error([value])
        return b""

    def get_batch(self, keys: Keys, /) -> list[bytes]:
        try:
            values = self._joined.store.get(keys, self._local_buffer_len)
        except kvferry.Error as error:
            values = [error] * len(keys)
        log_first_error(values)
        return [value if isinstance(value, bytes) else b"" for value in values]

    def get_buffer(self, key: Key, /) -> BufferHandle | None:
        return self.batch_get_buffer([key])[0]

    def batch_get_buffer(self, keys: Keys, /) -> list[BufferHandle | None]:
        """`None` on every failure."""
        try:
            reading = self._joined.store.open(keys)
            sizes, room = [], self._local_buffer_len
            for size in reading.lens():
                sizes.append(size if isinstance(size, int) and size <= room else 0)
                room -= sizes[-1]
                if isinstance(size, int) and not sizes[-1]:
                    log_first_error([self._excess(size)])
            handles = [blank_handle(size) for size in sizes]
            starts = [handle.ptr() for handle in handles]
            objects, offsets = range(len(sizes)), [0] * len(sizes)
            codes = codes_of(reading.read(objects, offsets, starts, sizes, is_raw=False))
        except kvferry.Error as error:
            log_first_error([error])
            return [None] * len(keys)
        return [handle if code > 0 else None for handle, code in zip(handles, codes, strict=True)]

    def get_into(self, key: Key, buffer_ptr: Word, size: Word) -> int:
        return self.batch_get_into_multi_buffers([key], [[buffer_ptr]], [[size]])[0]

    def batch_get_into(self, keys: Keys, buffer_ptrs: Words, sizes: Words) -> list[int]:
        return self.batch_get_into_multi_buffers(keys, each_alone(buffer_ptrs), each_alone(sizes))

    def batch_get_into_ascend(self, key: Key, buffer_ptrs: Words, sizes: Words) -> list[int]:
        return self.batch_get_into_multi_buffers([key], [buffer_ptrs], [sizes])

    def batch_get_into_multi_buffers(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Words],
        all_sizes: Sequence[Words],
        prefer_alloc_in_same_node: bool = False,
    ) -> list[int]:
        """The last argument asks for one transfer for each holder, which there always is."""
        try:
            return codes_of(self._joined.store.get_into(keys, all_buffer_ptrs, all_sizes, True))
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
