"""Closing engines and stores when they are collected, and at exit."""

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

_closers: list[Any] = []


def close_with(
    owner: object, close: Callable[..., object], *arguments: object
) -> Callable[[], Any]:
    """Calls `close` once: when `owner` is collected, at exit, or when the result is called."""
    closer = weakref.finalize(owner, close, *arguments)
    _closers.append(closer)
    for done in [each for each in _closers if not each.alive]:
        with contextlib.suppress(ValueError):
            _closers.remove(done)
    precede_torch_npu()
    return closer


def precede_torch_npu() -> None:
    """torch_npu shuts ACL down at exit, and peers must have let go of the NPU's memory by then."""
    if "torch_npu" in sys.modules:
        _register_hook()


@functools.cache
def _register_hook() -> None:
    # The latest hook runs first.
    atexit.register(_close_all)


def _close_all() -> None:
    while _closers:
        _closers.pop()()
