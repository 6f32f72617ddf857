"""The calls that lend more memory after `setup`, and take it back."""

import mmap
import operator
import os
from collections.abc import Sequence
from typing import Any

import kvferry
from kvferry import _native

from .._codes import FAILURE, on_error
from ..engine import _text
from ._memory import MooncakeHostMemAllocator
from ._puts import Word
from ._session import Session

# Mooncake allocates whole slabs of this length.
_SLAB_LEN = 4 << 20
_FAILURES = kvferry.Error, OSError, OverflowError, ValueError


class Segments(Session):
    """Peers reach these segments by the protocol of `setup`, whichever a call names."""

    def mount_segment(self, path: Any, size: Word, *rest: Any, **options: Any) -> dict[str, Any]:
        """Lends part of a file, or the memory at an address, which may be a GPU's."""
        mount = (
            self._mount_file if isinstance(path, str | bytes | os.PathLike) else self._mount_address
        )
        try:
            return {"ret": 0, "segment_ids": [mount(path, operator.index(size), *rest, **options)]}
        except _FAILURES as error:
            _native.log_error(f"cannot mount a segment: {error}")
            return {"ret": FAILURE, "segment_ids": []}

    def allocate_and_mount_segment(
        self, size: Word, protocol: str = "tcp", location: str = ""
    ) -> dict[str, Any]:
        length = -(-operator.index(size) // _SLAB_LEN) * _SLAB_LEN
        try:
            name = self._joined.allocate_and_mount(length)
        except _FAILURES as error:
            _native.log_error(f"cannot mount a segment of {length} bytes: {error}")
            return {"ret": FAILURE, "segment_ids": [], "allocated_size": 0}
        return {"ret": 0, "segment_ids": [name], "allocated_size": length}

    def unmount_segment(self, segment_ids: Sequence[str], grace_period_seconds: int = 0) -> int:
        """After a 0, no peer touches the memory. With a grace period, its objects move first."""
        return min(
            (self._unmount(_text(it), grace_period_seconds > 0) for it in segment_ids), default=0
        )

    unmount_and_free_segment = unmount_segment

    def alloc_from_mem_pool(self, size: Word, /) -> int:
        """As in Mooncake, this gives 0 unless the store was set up by `setup_dummy`."""
        is_dummy = self._membership is not None and not self._hostname
        return MooncakeHostMemAllocator().alloc(size) if is_dummy else 0

    def _mount_file(
        self, path: str, size: int, offset: Word = 0, protocol: str = "tcp", location: str = ""
    ) -> str:
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), size, offset=operator.index(offset))
        return self._joined.mount(kvferry.address_of(memory), size, location, memory)

    def _mount_address(
        self, start: Word, size: int, protocol: str = "tcp", location: str = ""
    ) -> str:
        return self._joined.mount(operator.index(start), size, location, None)

    @on_error(FAILURE)
    def _unmount(self, name: str, moves_all: bool) -> int:
        self._joined.unmount(name, moves_all)
        return 0
