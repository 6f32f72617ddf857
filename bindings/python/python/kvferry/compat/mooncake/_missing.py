"""The error for the names of Mooncake's that kvferry leaves out."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NoReturn

# `docs/mooncake.md` lists the same, and a test holds both against Mooncake's wheel.
_LEFT_OUT = """*_on_cuda *_into_cuda *_with_tp* *_with_parallelism* *_safetensor create_*_task
    query_task init_all get_offload_rpc_read_count unmount_local_disk_segment *BufferPool
    *BufferLease* EngramStore* MooncakeDistributedNoFRegister ParallelAxis TensorParallelism
    ReadTarget QueryTaskResponse TaskStatus TaskType PENDING SUCCESS REPLICA_* DiskDescriptor
    get_*_func_addr *RPCInterface RpcInterface create_rpc_* Received* SharedSegment"""


def refusal_for(owner: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module. Its error is the usual one, so that `hasattr` still works."""

    def refuse(name: str) -> NoReturn:
        if any(fnmatchcase(name, pattern) for pattern in _LEFT_OUT.split()):
            raise AttributeError(
                f"kvferry leaves out Mooncake's {owner}.{name}, since no serving engine calls it"
            )
        raise AttributeError(f"{owner} has no attribute {name!r}")

    return refuse


def left_out(name: str) -> property:
    """A method that is left out, for a class whose every call a `__getattr__` would slow down."""
    return property(lambda self: refusal_for(type(self).__name__)(name))


class RefusesLeftOut:
    """A base for a class that leaves out many methods."""

    def __getattr__(self, name: str) -> NoReturn:
        refusal_for(type(self).__name__)(name)
