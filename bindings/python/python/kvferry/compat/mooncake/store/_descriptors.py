"""Where an object's replicas are."""

import enum
from dataclasses import dataclass
from typing import NoReturn


class ReplicaStatus(enum.IntEnum):
    UNDEFINED = 0
    INITIALIZED = 1
    PROCESSING = 2
    COMPLETE = 3
    REMOVED = 4
    FAILED = 5


@dataclass(frozen=True)
class Descriptor:
    size: int
    buffer_address: int
    transport_endpoint: str


@dataclass(frozen=True)
class MemoryDescriptor:
    buffer_descriptor: Descriptor


@dataclass(frozen=True)
class ReplicaDescriptor:
    """A replica in memory, or with no buffer one on its holder's disk."""

    _buffer: Descriptor | None
    status: ReplicaStatus = ReplicaStatus.COMPLETE

    def is_memory_replica(self) -> bool:
        return self._buffer is not None

    def is_disk_replica(self) -> bool:
        """Mooncake means a file that all hosts share, which no replica is."""
        return False

    def is_local_disk_replica(self) -> bool:
        return self._buffer is None

    def get_memory_descriptor(self) -> MemoryDescriptor:
        if self._buffer is None:
            raise RuntimeError("the replica is on its holder's disk")
        return MemoryDescriptor(self._buffer)

    def get_disk_descriptor(self) -> NoReturn:
        raise RuntimeError("the replica is no file of its own")
