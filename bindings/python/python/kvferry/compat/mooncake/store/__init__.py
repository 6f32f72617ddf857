"""Mooncake's distributed store API. `docs/mooncake.md` lists where it differs."""

from .._missing import refusal_for
from ._client import MooncakeDistributedStore
from ._config import ObjectDataType, ReplicateConfig, SoftPinAction
from ._descriptors import Descriptor, MemoryDescriptor, ReplicaDescriptor, ReplicaStatus
from ._memory import BufferHandle, MooncakeHostMemAllocator, bind_to_numa_node

__all__ = [
    "BufferHandle",
    "Descriptor",
    "MemoryDescriptor",
    "MooncakeDistributedStore",
    "MooncakeHostMemAllocator",
    "ObjectDataType",
    "ReplicaDescriptor",
    "ReplicaStatus",
    "ReplicateConfig",
    "SoftPinAction",
    "bind_to_numa_node",
]

# As in pybind11, the members of these enums are names of the module too.
globals().update(ObjectDataType.__members__ | ReplicaStatus.__members__)

__getattr__ = refusal_for(__name__)
