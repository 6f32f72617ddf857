"""Host memory that the store's API hands out."""

import array
import mmap
import operator
import os
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex

import kvferry
from kvferry import _native

# Before Python 3.12, it takes a built-in base to be a buffer, and that takes no type argument.
if TYPE_CHECKING:
    _Bytes = array.array[int]
else:
    _Bytes = array.array

# An allocation outlives its allocator, as callers keep only the address.
_ALLOCATIONS: dict[int, mmap.mmap] = {}


class BufferHandle(_Bytes):
    """A copy of an object, as a writable buffer."""

    def ptr(self) -> int:
        return self.buffer_info()[0]

    def size(self) -> int:
        return len(self)


def blank_handle(size: int) -> BufferHandle:
    handle = BufferHandle("b", b"\0")
    handle *= size
    return handle


class MooncakeHostMemAllocator:
    """Page-aligned memory. The store takes any other memory just as well."""

    def alloc(self, size: SupportsIndex) -> int:
        """Returns the new memory's address, or 0 if there is none to be had."""
        try:
            memory = mmap.mmap(-1, operator.index(size), mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            _native.log_error(f"cannot allocate {size} bytes: {error}")
            return 0
        address = kvferry.address_of(memory)
        _ALLOCATIONS[address] = memory
        return address

    def free(self, ptr: SupportsIndex) -> int:
        return -1 if _ALLOCATIONS.pop(operator.index(ptr), None) is None else 0


def bind_to_numa_node(node: SupportsIndex) -> None:
    """Keeps the calling thread on the node's cores, where the kernel then prefers its memory."""
    cores = Path(f"/sys/devices/system/node/node{operator.index(node)}").glob("cpu[0-9]*")
    try:
        os.sched_setaffinity(0, {int(core.name.removeprefix("cpu")) for core in cores})
    except OSError:
        _native.log_warning(f"cannot bind to NUMA node {node}: it has no core that we may use")
