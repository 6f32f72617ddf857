"""Keeps an initiator from its peers' memory, as a container on the host's network does."""

import ctypes
import multiprocessing
import os
import traceback
from collections.abc import Callable
from typing import TypeVar

from workloads import require

CLONE_NEWPID = 0x2000_0000
Result = TypeVar("Result")


def in_pid_namespace(work: Callable[[], Result]) -> Result:
    """Calls `work` in a process that cannot see those that run now. This needs root."""
    results, far_end = multiprocessing.Pipe()
    # Only the children of the process that calls `unshare` are in the new namespace.
    if (helper := os.fork()) == 0:
        try:
            require(ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0, "root makes a pid namespace")
            if os.fork() == 0:
                far_end.send(work())
            else:
                os.wait()
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    far_end.close()
    result: Result = results.recv()
    os.waitpid(helper, 0)
    return result
